"""What this package imports, reads and calls in SGLang, apart from the targets in hooks.py.

Start-up checks each entry. When you use something new, add it here; if a release lacks it, add an adapter to
releases/. probe.py describes the notation.
"""

SCHEDULER = "managers.scheduler:Scheduler"
TOKENIZER = "managers.tokenizer_manager:TokenizerManager"
ENGINE = "entrypoints.engine:Engine"
RUNNER = "model_executor.model_runner:ModelRunner"
REQUEST = "managers.schedule_batch:Req"
LOADER = "model_loader.loader:DefaultModelLoader"
ACCUMULATOR = "managers.scheduler_components.output_streamer:_GenerationStreamAccumulator"
CHANNELS = "managers.scheduler_components.ipc_channels:SchedulerIpcChannels"
UPDATER = "model_executor.model_runner_components.weight_updater"
EXPORTER = "model_executor.model_runner_components.weight_exporter:WeightExporter"
PREFIX_CACHE = "mem_cache.base_prefix_cache:BasePrefixCache"
RETRACT = "managers.schedule_batch:retract_all"
HTTP = "entrypoints.http_server"
MESSAGES = "managers.io_struct"
PARALLEL = "runtime_context:get_parallel()"


def each(owner: str, *names: str) -> list[str]:
    """These names of a module or a class."""
    return [f"{owner}{'.' if ':' in owner else ':'}{name}" for name in names]


_BUCKET = ("flush_cache", "weight_version", "torch_empty_cache")

NEEDS = [
    # Plugins, configuration and helpers.
    *each("plugins.hook_registry", "HookRegistry.register(target, hook, hook_type)", "HookRegistry.apply_hooks()"),
    *each("plugins.hook_registry", "HookRegistry._patched", "HookType"),
    "plugins:load_plugins()",
    "managers.data_parallel_controller:load_plugins",
    "speculative.spec_info:SpeculativeAlgorithm.is_standalone(self)",
    "managers.schedule_batch:ScheduleBatch.batch_is_full settable",
    *each("runtime_context", "get_server_args()", "get_parallel()", "get_device()", "get_serving()", "get_exec()"),
    *each(PARALLEL, "tp_size", "tp_rank", "tp_group", "dp_size", "dp_rank", "attn_dp_size", "nnodes"),
    *each("server_args:ServerArgs", "device", "weight_version", "enable_torch_compile", "enable_eplb"),
    *each("server_args:ServerArgs", "cpu_offload_gb", "offload_group_size", "enable_weights_cpu_backup"),
    *each("server_args:ServerArgs", "tokenizer_worker_num", "pp_size", "json_model_override_args"),
    "runtime_context:get_model().weight_cache_mode",
    "environ:envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH",
    *each("platforms:current_platform", "synchronize()", "empty_cache()"),
    *each("platforms:current_platform", "get_available_memory(device_id)", "get_device_uuid(device_id)"),
    *each("utils", "MultiprocessingSerializer.deserialize(data)", "dynamic_import(func_path)"),
    "utils:normalize_serialized_named_tensor_payloads(payloads)",
    "utils:init_custom_process_group(backend=, store=, world_size=, rank=, group_name=, timeout=)",
    "utils.patch_torch:monkey_patch_torch_reductions()",
    # Messages, and the fields of stock's requests that control/stock.py reads.
    *each(MESSAGES, "BaseReq.rid", "hook_custom_types(...)", "AbortReq.abort_all", "AbortReq.finished_reason"),
    *each(MESSAGES, "PauseGenerationReqInput.mode", "ContinueGenerationReqInput.torch_empty_cache"),
    *each(f"{MESSAGES}:UpdateWeightFromDiskReqInput", "model_path", "load_format", "recapture_cuda_graph", *_BUCKET),
    *each(f"{MESSAGES}:UpdateWeightsFromDistributedReqInput", "names", "dtypes", "shapes", "group_name", *_BUCKET),
    f"{MESSAGES}:UpdateWeightsFromDistributedReqInput.load_format",
    *each(f"{MESSAGES}:UpdateWeightsFromTensorReqInput", "serialized_named_tensors", "load_format", *_BUCKET),
    *each(f"{MESSAGES}:UpdateWeightsFromIPCReqInput", "zmq_handles", *_BUCKET),
    *each(f"{MESSAGES}:InitWeightsUpdateGroupReqInput", "master_address", "master_port", "rank_offset", "world_size"),
    *each(f"{MESSAGES}:InitWeightsUpdateGroupReqInput", "group_name", "backend"),
    *each(f"{MESSAGES}:CheckWeightsReqInput", "action", "allow_quant_error", "skip_tensor_list", "selector"),
    *each(MESSAGES, "BeginWeightUpdateReqInput.selector", "UpdateWeightVersionReqInput.new_version"),
    *each(MESSAGES, "GetWeightsByNameReqInput.name", "GetWeightsByNameReqInput.truncate_size"),
    *each(MESSAGES, "ReleaseMemoryOccupationReqInput.tags", "ResumeMemoryOccupationReqInput.tags"),
    f"{MESSAGES}:DestroyWeightsUpdateGroupReqInput.group_name",
    # The scheduler and its requests.
    *each(SCHEDULER, "tp_worker", "draft_worker", "spec_algorithm", "memory_saver_adapter", "metrics_collector"),
    *each(SCHEDULER, "waiting_queue", "result_queue", "cur_batch_for_debug", "gracefully_exit", "_engine_paused"),
    *each(SCHEDULER, "ipc_channels", "load_inquirer", "_request_dispatcher"),
    *each(SCHEDULER, "send_control_output(self, output, recv_req)", "abort_request(self, recv_req)"),
    *each(SCHEDULER, "is_fully_idle(self, ignore_waiting=)", "flush_cache(self, empty_cache=)"),
    *each(SCHEDULER, "pause_generation(self, recv_req)", "continue_generation(self, recv_req)"),
    f"{SCHEDULER}.record_weight_version_change(self, new_version)",
    "managers.scheduler_components.load_inquirer:SchedulerLoadInquirer.get_loads(self)",
    "observability.metrics_collector:SchedulerMetricsCollector.observe_weight_load(self, duration_seconds, source)",
    *each(CHANNELS, "recv_from_tokenizer", "recv_from_rpc"),
    *each(REQUEST, "rid", "stream", "output_ids", "extra_key", "kv", "weight_version_events"),
    *each(REQUEST, "session", "to_finish", "lora_id", "cache_request_handle", "retraction_count", "detach_kv(self)"),
    *each(REQUEST, "finished(self)", "origin_input_ids", "input_embeds", "hidden_states", "routed_experts_start_len"),
    *each(REQUEST, "return_routed_experts", "return_indexer_topk", "routed_experts", "indexer_topk"),
    *each(SCHEDULER, "chunked_req settable", "_pending_chunked_abort_req", "running_batch", "disaggregation_mode"),
    *each(SCHEDULER, "tree_cache", "req_to_token_pool", "token_to_kv_pool_allocator", "hisparse_coordinator"),
    *each(SCHEDULER, "enable_lora", "enable_hicache_storage", "_record_kv_event_lora_name(self, req, lora_name)"),
    *each(PREFIX_CACHE, "release_session(self, session_id)", "release_aborted_request(self, handle)"),
    f"{RETRACT}(reqs=, req_to_token_pool=, token_to_kv_pool_allocator=, tree_cache=, hisparse_coordinator=)",
    *each("disaggregation.utils:DisaggregationMode", "NULL", "PREFILL", "DECODE"),
    "managers.mm_schedule:embedding_cache",
    "state_capturer.routed_experts:get_global_experts_capturer()",
    "state_capturer.indexer_topk:get_global_indexer_capturer()",
    "state_capturer.base:BaseTopkCapturer.get_topk(self, req_pool_idx, seqlen, req_to_token_pool, start_len)",
    "managers.schedule_batch:FINISH_ABORT(message, status_code)",
    *each(ACCUMULATOR, "rids", "weight_versions", "current_weight_version"),
    "utils.weight_versions:compute_weight_version_spans(events, current_version, num_output_tokens)",
    # Model runners and loaders.
    *each(
        RUNNER,
        "model",
        "model_config",
        "load_config",
        "device",
        "token_to_kv_pool",
        "req_to_token_pool",
        "_weight_checker",
    ),
    *each(RUNNER, "weight_updater", "weight_exporter", "weight_update_scope(self)"),
    f"{RUNNER}.check_weights(self, action, allow_quant_error, skip_tensor_list=, role=)",
    f"{RUNNER}.check_weights(self, names=, ...)",
    f"{RUNNER}.update_model_fields(self, new_model, model_path=, load_format=, load_config=)",
    *each(UPDATER, "WeightUpdater.custom_weight_loaders", "WeightUpdater.recapture_cuda_graph"),
    f"{UPDATER}:_unsupported_derived_weight_cache_error(model)",
    *each(EXPORTER, "get_weights_by_name(self, name, truncate_size)", "_check_weight_export_supported(self)"),
    f"{EXPORTER}.save_sharded_model(self, path, pattern, max_size)",
    "speculative.base_spec_worker:BaseSpecWorker.weight_update_runners(self)",
    *each(LOADER, "restore_weights_before_loading(model, target_device)", "postprocess_weights(model, target_device)"),
    f"{LOADER}._prepare_weights(self, model_name_or_path, revision, fall_back_to_pt)",
    *each("model_loader.loader", "post_load_weights(model)", "RemoteModelLoader.save_model(model, model_path, url)"),
    "model_loader.loader:_initialize_model(model_config, load_config, quant_config)",
    "model_loader.loader:_get_quantization_config(model_config, load_config)",
    "model_loader.utils:set_default_torch_dtype(dtype)",
    "configs.load_config:LoadConfig(download_dir=)",
    *each("layers.vocab_parallel_embedding:VocabParallelEmbedding", "shard_indices", "num_embeddings_per_partition"),
    # The tokenizer manager and the HTTP server.
    *each(TOKENIZER, "model_path", "model_config", "mm_processor", "is_pause", "model_update_lock"),
    *each(TOKENIZER, "_result_dispatcher", "_dispatch_to_scheduler(self, obj)", "auto_create_handle_loop(self)"),
    *each(TOKENIZER, "abort_request(self, abort_all=)", "config_value(self, name)"),
    f"{TOKENIZER}._update_weight_version_if_provided(self, weight_version)",
    f"{TOKENIZER}._update_model_path_info(self, model_path, load_format)",
    *each(TOKENIZER, "is_pause_cond", "_handle_abort_req(self, recv_obj)"),
    f"{MESSAGES}:AbortReq.weight_versions",
    "managers.utils:is_health_check_generate_req(recv_req)",
    "managers.schedule_batch:MultimodalDataItem.release_transport_proxies(self)",
    "multimodal.processors.base_processor:BaseMultimodalProcessor.clear_preprocess_cache(self)",
    *each(ENGINE, "loop", "tokenizer_manager", "begin_weight_update(self)"),
    *each(HTTP, "app", "get_global_state()", "begin_weight_update", "ready"),
    *each("utils.auth", "AuthLevel.NORMAL", "AuthLevel.ADMIN_OPTIONAL", "auth_level(level)"),
    "utils.auth:_get_auth_level_from_app_and_scope(app, scope)",
]

_LORAS = "lora.lora_manager:LoRAManager"
_POOL = "lora.mem_pool:LoRAMemoryPool"

# Where any of these is not met, the plugin takes no adapters and leaves SGLang's LoRA routes as they are.
LORA_NEEDS = [
    *each(_LORAS, "_notify_lora_slots_updated(self, slot_ids)", "_unload_lora_adapter(self, lora_ref)"),
    *each(_LORAS, "configs", "loras", "lora_refs", "num_pinned_loras", "memory_pool"),
    *each(_LORAS, "lora_modules", "embed_tokens_module", "lm_head_module", "target_modules", "max_lora_rank"),
    *each(_LORAS, "base_model", "base_hf_config", "load_config", "lora_backend", "dtype"),
    *each(_POOL, "A_buffer", "B_buffer", "embedding_A_buffer", "embedding_B_buffer"),
    *each(_POOL, "lm_head_A_buffer", "lm_head_B_buffer", "uid_to_buffer_id", "pin_memory_available"),
    f"{_POOL}.buffer_id_to_uid",
    f"{_POOL}.load_lora_weight_to_buffer(self, uid, buffer_id, lora_adapter, lora_modules, "
    "lora_embed_tokens_module, lora_lm_head_module)",
    "lora.lora:LoRAAdapter(uid, config, base_hf_config, load_config, lora_backend, base_model=)",
    *each("lora.lora:LoRAAdapter", "initialize_weights_from_tensors(self, tensors)", "scaling", "layers", "uid"),
    "lora.lora_config:LoRAConfig.from_dict(config_dict)",
    *each("lora.lora_registry:LoRARef", "lora_id", "lora_name", "lora_path", "pinned"),
    "lora.layers:FusedMoEWithLoRA",
    "lora.mem_pool:get_normalized_target_modules(target_modules)",
    "lora.utils:get_target_module_name(full_module_name, target_modules)",
    "runtime_context:get_lora()",
    "utils.weight_versions:WeightVersionEvent(old_version, num_output_tokens)",
    *each(SCHEDULER, "collect_inflight_reqs(self)", "_add_request_to_queue(self, req, is_retracted=)", "last_batch"),
    *each("managers.schedule_batch:ScheduleBatch", "filter_batch(self, keep_indices=)", "merge_batch(self, other)"),
    f"{REQUEST}.set_finish_with_abort(self, error_msg)",
    f"{RUNNER}.lora_manager",
    *each(TOKENIZER, "lora_registry", "served_model_name"),
    *each(f"{MESSAGES}:LoadLoRAAdapterFromTensorsReqInput", "serialized_named_tensors", "expected_checksums"),
    *each(f"{MESSAGES}:LoadLoRAAdapterFromTensorsReqInput", "config_dict", "added_tokens_config", "load_format"),
    *each(f"{MESSAGES}:LoRAUpdateOutput", "success", "error_message", "loaded_adapters"),
]
