"""The instances of a model keep their weights in the store of the server's arena."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from support import MIB, eventually
from support.serving import SCRIPTED, SCRIPTED_CONFIG, add_model

SHARING = """
def initialize(self, args):
    import tensorferry as ferry

    def load():
        with open(os.path.join(args["model_repository"], "loads"), "a") as loads:
            print(os.getpid(), file=loads)
        return {"table": np.arange(4 << 20)}

    self.arena = ferry.default_arena()
    self.weights = self.arena.store.get_or_create(args["model_name"], load)
"""
MEETING = """
pathlib.Path({folder!r}, str(os.getpid())).touch()
while len(os.listdir({folder!r})) < 4:
    time.sleep(0.005)
return [text(f"{{os.getpid()}} {{self.weights['table'].sum()}}")]
"""
OVERWRITING = """\
data = pb.get_input_tensor_by_name(request, "data").as_numpy()
data += 1
request.get_response_sender().send(text(data.sum()), FINAL)
"""


def ask_each_instance(server, folder):
    """No request ends before all four have begun, so each is on another instance."""
    folder.mkdir()
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(server.run, [MEETING.format(folder=str(folder))] * 4)
        pids, sums = zip(*(map(int, answer.split()) for answer in answers), strict=True)
    assert set(sums) == {sum(range(4 << 20))}
    return set(pids)


def test_four_instances_have_one_copy_and_restarts_load_nothing(repository, serve, tmp_path):
    config = SCRIPTED_CONFIG + "instance_group { count: 4 kind: KIND_CPU }"
    model = add_model(repository, "script", config, SCRIPTED + SHARING)
    server = serve()
    before = ask_each_instance(server, tmp_path / "before")
    for pid in before:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: len(set(server.children()) - before) == 4 and server.is_ready("script"))
    assert not before & ask_each_instance(server, tmp_path / "after")
    assert len((model / "loads").read_text().split()) == 1
    assert 32 * MIB <= server.evaluate("self.arena.stats().live_bytes") < 33 * MIB


def test_a_stored_array_is_unchanged_by_a_model_that_writes_into_it_as_its_input(server):
    answer = server.run(f"""
        import tensorferry as ferry
        store = ferry.default_arena().store
        store.put("table", np.ones(1 << 20, "uint8"))
        code = np.array([{OVERWRITING!r}], object)
        inputs = [pb.Tensor("code", code), pb.Tensor("data", store.get("table"))]
        call = pb.InferenceRequest(
            model_name="stream", requested_output_names=["text"], inputs=inputs
        )
        theirs = next(call.exec(decoupled=True)).output_tensors()[0].as_numpy()[0].decode()
        ours = store.get("table").sum()
        store.delete("table")
        return [text(f"{{theirs}} {{ours}}")]
    """)
    assert answer == f"{2 * MIB} {MIB}"
