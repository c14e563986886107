"""One server under kills, reloads and abuse: `make soak DURATION=SECONDS`.

Every request must end once, and rightly; only one whose worker was killed, or whose model was
unloaded, may fail. Between rounds the server is left to rest, and what it holds then must be flat.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from soak import abuse
from support import MIB, TIMEOUT, eventually
from support.serving import (
    DECOUPLED,
    ECHO,
    JSON_LENGTH,
    Server,
    add_model,
    binary,
    echoed,
    serve_command,
)
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

ROUNDS = 10
# Buffers and allocators take some rounds to reach their working size.
WARM_ROUNDS = 4
MAX_GROWTH = 1.2

PORTS = echoed("a", "UINT8", [-1])
METERED = """
def initialize(self, args):
    family = pb.MetricFamily("soak_workers", "Help", pb.MetricFamily.GAUGE)
    self.metric = family.Metric({"pid": str(os.getpid())})
"""
STREAMING = """
async def execute(self, requests):
    sender, data = requests[0].get_response_sender(), requests[0].inputs()[0].as_numpy()
    for part in np.array_split(data, 8):
        sender.send(pb.InferenceResponse([pb.Tensor("out_a", part)]))
        await asyncio.sleep(0.001)
    sender.send(flags=FINAL)
"""
CALLING = """
def execute(self, requests):
    inputs = requests[0].inputs()
    call = pb.InferenceRequest(model_name="mortal", inputs=inputs, requested_output_names=[])
    response = call.exec()
    return [pb.InferenceResponse(response.output_tensors(), response.error())]
"""
CHAIN = """
platform: "ensemble"
ensemble_scheduling {
  step { model_name: "steady" input_map { key: "a" value: "a" }
         output_map { key: "out_a" value: "between" } }
  step { model_name: "reloaded" input_map { key: "a" value: "between" }
         output_map { key: "out_a" value: "out_a" } }
}
"""

# Each model's config and code, and what its errors may say. All give their input back.
DEATH = "was killed|is restarting|did not restart"
MODELS = {
    "steady": (PORTS, ECHO, None),
    "reloaded": (PORTS, METERED + ECHO, None),
    "chain": (PORTS + CHAIN, "pass", None),
    "mortal": (PORTS + "instance_group { count: 2 }", METERED + ECHO, DEATH),
    "caller": (PORTS, CALLING, DEATH),
    "passing": (PORTS, ECHO, "unloaded"),
    "stream": (PORTS + DECOUPLED, STREAMING, DEATH),
}
PLAIN = [name for name in MODELS if name != "stream"]
WORKERS = 7 + len(abuse.WORKING)


def payload(rng):
    return rng.randbytes(rng.choice([8, 1000, 100_000, MIB]))


def outcome(model, sent, received, error):
    if error:
        allowed = MODELS[model][2]
        assert allowed and re.search(allowed, error), f"{model} failed: {error}"
        assert sent.startswith(received), f"{model} sent wrong bytes before its error"
        return "failed, as they may"
    assert received == sent, f"{model} gave {len(received)} wrong bytes for {len(sent)}"
    return "served"


def post(server, model, data):
    request = binary("a", "UINT8", [len(data)], data, parameters={"binary_data_output": True})
    return server.send(f"/v2/models/{model}/infer", *request)


def over_grpc(rng, channel, sent):
    def request(number, model, data):
        request = ModelInferRequest(model_name=model, id=number, raw_input_contents=[data])
        request.inputs.add(name="a", datatype="UINT8", shape=[len(data)])
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        return request

    sent |= {str(it): (rng.choice(list(MODELS)), payload(rng)) for it in range(12)}
    requests = [request(number, *it) for number, it in sent.items()]
    return GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests), timeout=TIMEOUT)


def ask_over_http(server, rng):
    model, data = rng.choice(PLAIN), payload(rng)
    with contextlib.closing(post(server, model, data)) as connection:
        response = connection.getresponse()
        body = response.read()
    split = int(response.getheader(JSON_LENGTH, len(body)))
    yield outcome(model, data, body[split:], response.status != 200 and body.decode())


def ask_over_grpc(server, rng):
    unended, received = {}, {}
    with grpc.insecure_channel(server.grpc) as channel:
        for message in over_grpc(rng, channel, unended):
            response, number = message.infer_response, message.infer_response.id
            assert number in unended, f"a response after the end: {message.error_message}"
            received[number] = received.get(number, b"") + b"".join(response.raw_output_contents)
            if response.parameters["triton_final_response"].bool_param:
                yield outcome(*unended.pop(number), received[number], message.error_message)
    assert not unended, f"requests to {[it[0] for it in unended.values()]} never ended"


def leave(server, rng):
    with contextlib.closing(post(server, rng.choice(PLAIN), payload(rng))):
        time.sleep(rng.random() / 500)
    with contextlib.closing(server.send("/v2/models/steady/infer", b"{", {"Content-Length": MIB})):
        pass
    with grpc.insecure_channel(server.grpc) as channel:
        responses = over_grpc(rng, channel, {})
        next(responses)
        responses.cancel()
    yield from 3 * ["disconnects"]
    time.sleep(0.05)


def workers(server):
    """The name of each worker's instance, by its pid."""
    found = {}
    # A thread or a process may end while it is looked at.
    with contextlib.suppress(OSError):
        for pid in server.children():
            command = Path(f"/proc/{pid}/cmdline").read_text()
            if "boot.py" in command:
                found[pid] = command.rstrip("\0").split("\0")[-1]
    return found


def kill(server, rng):
    time.sleep(2 * rng.random())
    mortals = [pid for pid, name in workers(server).items() if re.match("mortal|stream", name)]
    if mortals:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rng.choice(mortals), signal.SIGKILL)
            yield "kills"


def control(server, action, model):
    return server.ask(f"/v2/repository/models/{model}/{action}", b"")[1]


def reload(server, rng):
    model = rng.choice(["reloaded", "reloaded", "mortal", "stream", "passing"])
    file = server.models / model / "1/model.py"
    if model == "reloaded" and rng.random() < 0.3:
        file.rename(aside := file.with_suffix(".aside"))
        assert control(server, "load", model), "a model with no file loaded"
        aside.rename(file)
        yield "failed reloads"
    if model == "passing":
        assert control(server, "unload", model) is None
    file.touch()
    refusal = control(server, "load", model)
    assert refusal is None or (MODELS[model][2] and "was killed" in refusal["error"]), refusal
    yield "failed reloads" if refusal else "reloads"
    server.count("nv_inference_count")
    time.sleep(rng.random() / 2)


def storm(server, seconds, rng):
    until = time.monotonic() + seconds

    def repeat(activity, seed):
        counts, rng = Counter(), random.Random(seed)
        while time.monotonic() < until:
            counts.update(activity(server, rng))
        return counts

    activities = [ask_over_http, ask_over_http, ask_over_grpc, leave, kill, reload]
    activities += abuse.ACTIVITIES
    with ThreadPoolExecutor(len(activities)) as pool:
        return sum(pool.map(repeat, activities, [rng.random() for _ in activities]), Counter())


def private_memory(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def rest(server):
    """Waits until nothing of the round is left, and measures."""

    def remains():
        page = server.fetch("/metrics", address=server.metrics).data.decode()
        names = "nv_inference_pending_request_count|tensorferry_arena_(?:live_bytes|members)"
        sums = Counter(soak_workers=page.count("\nsoak_workers{"), workers=len(workers(server)))
        for name, value in re.findall(rf"^({names})\S* (\S+)", page, re.MULTILINE):
            sums[name] += float(value)
        return sums

    expected = Counter(soak_workers=3, workers=WORKERS, tensorferry_arena_members=WORKERS + 1)
    try:
        eventually(lambda: time.sleep(0.1) or (server.is_ready() and remains() == expected))
    except AssertionError:
        raise AssertionError(f"at rest: {remains()}, not {expected}; {server.states()}") from None
    # The server gives its free heap back after a second of quiet.
    time.sleep(2)
    lasting = [pid for pid, name in workers(server).items() if re.match("steady|caller", name)]
    pids = [server.process.pid, *lasting]
    return {
        "server MiB": private_memory(server.process.pid),
        "workers MiB": sum(map(private_memory, lasting)),
        "mappings": sum(Path(f"/proc/{pid}/maps").read_text().count("\n") for pid in pids),
        "descriptors": sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids),
    }


def soak(folder, seconds, seed):
    for name, (config, code, _) in MODELS.items():
        add_model(folder / "models", name, config, code)
    abuse.add_models(folder / "models")
    loads = [f"--load-model={name}" for name in (*MODELS, *abuse.WORKING)]
    flags = "--model-control-mode=explicit", *loads, *abuse.FLAGS
    command = serve_command(folder / "models", *flags)
    rng, counts, history = random.Random(seed), Counter(), []
    # Each of glibc's pools keeps some free memory, which would hide a leak or look like one.
    with Server(command, folder / "log", {"MALLOC_ARENA_MAX": "1"}) as server:
        server.models = folder / "models"
        for number in range(1, ROUNDS + 1):
            counts += storm(server, seconds / ROUNDS, rng)
            history.append(rest(server))
            counts.update(abuse.fill_the_arena(server))
            shown = ", ".join(f"{value:.0f} {name}" for name, value in history[-1].items())
            print(f"round {number} of {ROUNDS}: {shown}", flush=True)
        assert server.stop() == 0
    print(", ".join(f"{count:,} {what}" for what, count in counts.most_common()))
    assert all(counts[it] for it in ("served", "kills", "disconnects", "reloads")), "too short"
    for name in history[0]:
        # A leak raises even the lowest of the last rounds.
        early = max(it[name] for it in history[:WARM_ROUNDS])
        late = min(it[name] for it in history[-3:])
        most = early if name == "descriptors" else early * MAX_GROWTH
        assert late <= most, f"{name} grew from {early:.0f} to {late:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=600)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            soak(Path(folder), given.seconds, given.seed)
        except Exception:
            print(*Path(folder, "log").read_text().splitlines()[-30:], sep="\n", file=sys.stderr)
            raise
    print("Every request ended once. Memory and descriptors are flat.")


if __name__ == "__main__":
    main()
