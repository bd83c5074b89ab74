"""Folders that change while a real server reads them, or that hold two saves."""

import os
import shutil
import threading

import pytest
import torch

from tests.server.harness import Server


@pytest.mark.parametrize("server", ["tp1", "tp2"], indirect=True)
def test_a_file_that_is_cut_short_again_and_again_never_ends_the_server(server, a, b, tmp_path):
    folder, done = shutil.copytree(b.path, tmp_path / "b"), threading.Event()
    file = folder / "model.safetensors"
    whole = file.read_bytes()

    def rewrite():
        while not done.wait(0.004):
            os.truncate(file, 0)
            done.wait(0.002)
            file.write_bytes(whole)

    writer, caught = server.pool.submit(rewrite), 0
    try:
        for _ in range(2000):
            if (reply := server.post("/update_weights_from_disk", model_path=str(folder))).is_success:
                server.assert_serves(b, label=False)
                server.publish(a)
                continue
            assert reply.status_code == 400 and str(file) in reply.text, reply.text
            if (caught := caught + ("while it was read" in reply.text)) == 5:
                break
    finally:
        done.set()
        writer.result()
    assert caught
    server.assert_serves(a)


@pytest.mark.slow
def test_a_server_starts_on_a_folder_with_two_saves_and_takes_neither_from_it(make_version, b):
    start = make_version("two-saves", "llama", 0)
    torch.save(b.tensors, f"{start.path}/pytorch_model.bin")
    with Server(start) as server:
        reply = server.post("/update_weights_from_disk", model_path=start.path)
        assert reply.status_code == 400 and "model.safetensors and pytorch_model.bin differ" in reply.text
        server.assert_serves(start, label=False)
        server.ok("/update_weights_from_disk", model_path=f"{start.path}/pytorch_model.bin")
        server.assert_serves(b, label=False)
