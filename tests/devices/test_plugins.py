"""Backends from outside, in C, Rust and Python, good and bad, and the commands for them."""

import itertools
import json
import os
import subprocess
import sys

import pytest
from simulated import LIBRARY
from support import ROOT, TIMEOUT, run_python
from support.orderings import NEW, bytes_in, filled
from threaded import Plain

import tensorferry as ferry

EXAMPLE = ROOT / "examples/c_plugin/plugin.c"
numbers = itertools.count()


def fresh_name():
    """A backend stays registered for good."""
    return f"guest{next(numbers)}"


def command(*arguments, site="", **environment):
    return subprocess.run(
        [sys.executable, "-m", "tensorferry", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
        env={**os.environ, "PYTHONPATH": f"{ROOT}/tests/site:{site}".strip(":"), **environment},
    )


def assert_conforms(target, **options):
    done = command("check-plugin", target, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert " 0 failed" in done.stdout and "passed  " in done.stdout
    return done.stdout


def compile_plugin(source, library):
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include"]
    subprocess.run(["cc", "-fvisibility=hidden", *flags, source, "-o", library], check=True)
    return library


@pytest.fixture
def altered(tmp_path):
    """Builds the example under a fresh name, after some statements have changed its `table`."""

    def altered(statements, declarations=""):
        name = fresh_name()
        (source := tmp_path / f"{name}.c").write_text(f"""
            #define tensorferry_plugin unaltered
            #include "{EXAMPLE}"
            #undef tensorferry_plugin
            {declarations}
            __attribute__((visibility("default"))) const TfPlugin *tensorferry_plugin(void) {{
                static struct {{ TfPlugin table; const char *later[4]; }} newer;
                TfPlugin *table = &newer.table;
                *table = TABLE;
                table->name = "{name}";
                {statements};
                return table;
            }}
        """)
        return compile_plugin(source, source.with_suffix(".so"))

    return altered


@pytest.fixture
def installed(tmp_path):
    """A folder that has a package with these entry points."""

    def installed(**entries):
        (info := tmp_path / "vendor-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1\n")
        lines = [f"{name} = {target}" for name, target in entries.items()]
        (info / "entry_points.txt").write_text("\n".join(["[tensorferry.backends]", *lines]))
        return tmp_path

    return installed


def test_the_example_in_c_conforms(tmp_path):
    report = assert_conforms(compile_plugin(EXAMPLE, tmp_path / "libtoy.so"))
    assert "passed  toy:1: two mappings of a segment are one memory" in report
    assert "skipped toy:0: a stream waits for an event: it needs streams\n" in report


def test_the_example_in_rust_conforms():
    assert "heap:0" in assert_conforms(LIBRARY.with_name("libtensorferry_example_plugin.so"))


def test_the_host_conforms():
    assert_conforms("cpu")


def test_a_backend_in_python_with_streams_conforms_by_its_entry_point(installed):
    report = assert_conforms("threaded", site=installed(threaded="threaded:Threaded"))
    assert "passed  threaded:0: a stream waits for an event" in report


def test_a_file_that_is_no_plugin_is_refused_by_name(tmp_path):
    (tmp_path / "text.so").write_text("not a library\n" * 10)
    (tmp_path / "other.c").write_text("int other;")
    compile_plugin(tmp_path / "other.c", tmp_path / "other.so")
    for name, reason in [
        ("missing.so", "No such file"),
        ("text.so", "ELF"),
        ("other.so", "does not export tensorferry_plugin"),
    ]:
        with pytest.raises(ferry.DeviceError, match=f"{name}.*{reason}"):
            ferry.load_plugin(tmp_path / name)
    done = command("check-plugin", tmp_path / "missing.so")
    assert done.returncode == 1 and done.stderr.startswith("tensorferry: cannot load plug-in")
    done = command("check-plugin", ROOT / "tests/site/threaded.py")
    assert done.returncode == 1 and "entry point" in done.stderr


@pytest.mark.parametrize(
    ("statements", "reason"),
    [
        ("table = NULL", "gave no table"),
        ("table->abi_major = 2", r"interface 2\.0, and this tensorferry has 1\."),
        ("table->size = 0", r"sizeof\(TfPlugin\)"),
        ("table->copy = NULL", "lacks copy, which is required"),
        ("table->unmap_segment = NULL", "has create_segment but lacks unmap_segment"),
        ("table->size = offsetof(TfPlugin, map_segment)", "lacks map_segment"),
        ("table->name = NULL", "cannot be named"),
        ('table->name = "cpu"', "registered already"),
        ("void absent(void); absent()", "undefined symbol: absent"),
    ],
)
def test_a_bad_table_is_refused_and_disturbs_no_other_backend(altered, statements, reason):
    before = ferry.backends()
    with pytest.raises(ferry.DeviceError, match=reason):
        ferry.load_plugin(altered(statements))
    assert ferry.backends() == before
    assert bytes_in(filled("sim:0", NEW)) == {NEW}


@pytest.mark.parametrize(
    ("statements", "abilities"),
    [
        ("table->size = offsetof(TfPlugin, set_device)", set()),
        ('table->size = sizeof newer; table->abi_minor = 9; newer.later[0] = "new"', {"sharing"}),
    ],
)
def test_an_older_or_newer_table_works_with_what_both_sides_know(altered, statements, abilities):
    backend = ferry.load_plugin(altered(statements))
    assert backend.abilities == abilities
    assert bytes_in(filled(f"{backend.name}:0", NEW).to(f"{backend.name}:1")) == {NEW}


def test_a_plugin_that_panics_while_loading_is_an_error():
    done = command("check-plugin", LIBRARY, TENSORFERRY_SIM="unknown=1")
    assert done.returncode == 1 and done.stderr.endswith("it gave no table\n")


def test_a_check_that_crashes_leaves_no_second_process(altered):
    """One that lived on would keep the command's output open, and this would time out."""
    done = command("check-plugin", altered("*(void **)&table->map_segment = (void *)abort"))
    assert "is seen in the other process: its process ended with status -6" in done.stdout
    assert "that made it: the other process ended with status -6" in done.stdout


def test_a_crash_fails_one_check_and_the_rest_still_run(altered):
    crash = """
        #include <signal.h>
        static TfStatus crash(void *state, uint32_t device, size_t len, TfAddress *at, TfError *e) {
            if (len > MEMORY) raise(SIGKILL);
            return allocate(state, device, len, at, e);
        }"""
    done = command("check-plugin", altered("table->allocate = crash", crash))
    assert done.returncode == 1 and " 2 failed" in done.stdout
    assert "is out of memory: its process ended with status -9" in done.stdout
    assert ":1: bytes come back as they went\n" in done.stdout


def test_a_plugin_that_maps_the_wrong_bytes_fails():
    settings = "visible=0 without=STREAMS wrong_bytes=1"
    done = command("check-plugin", "sim", TENSORFERRY_SIM=settings)
    assert done.returncode == 1
    assert "FAILED  sim:0: two mappings of a segment are one memory" in done.stdout


def test_broken_entry_points_stop_no_other_and_are_listed_with_their_reasons(installed):
    site = installed(
        absent="no_such_module:backend",
        exits="sys:exit",
        lost="os:devnull",
        number="math:pi",
        plain="threaded:Plain",
    )
    done = command("devices", "--json", site=site, TENSORFERRY_SIM="visible=1")
    listed = {it["name"]: it for it in json.loads(done.stdout)["backends"]}
    for name, reason in [
        ("absent", "no_such_module"),
        ("exits", "SystemExit"),
        ("lost", "cannot load plug-in"),
        ("number", "TypeError"),
    ]:
        assert not listed[name]["available"] and reason in listed[name]["reason"]
    assert listed["plain"]["available"] and listed["plain"]["abilities"] == []
    assert "streams" in listed["sim"]["abilities"] and listed["sim"]["reason"] is None
    assert listed["sim"]["devices"] == [
        {
            "index": 0,
            "name": "Simulated device 1",
            "uuid": "51515151-5151-5151-5151-515151515151",
            "total_memory": 1 << 30,
            "major": 1,
            "minor": 1,
            "multi_processor_count": 0,
            "segment_granularity": 65536,
            "is_software": False,
        }
    ]
    program = """
        import tensorferry as ferry
        try:
            ferry.backend("absent")
        except ferry.DeviceError as error:
            print(error)
    """
    assert "no_such_module" in run_python(program, env={"PYTHONPATH": str(site)})


def test_devices_prints_each_device_or_why_there_is_none():
    assert "  sim:1  Simulated device 1  1.0 GiB" in command("devices").stdout
    hidden = command("devices", TENSORFERRY_SIM="visible=")
    assert hidden.returncode == 0 and "every device is hidden" in hidden.stdout


def test_a_backend_in_python_is_a_device_like_any_other():
    backend = ferry.register_backend(name := fresh_name(), Plain)
    assert (backend.abilities, backend.get_compute_capability()) == (set(), 31)
    assert bytes_in(filled("sim:0", NEW).to(name).to("sim:1")) == {NEW}
    with pytest.raises(ferry.DeviceError, match="registered already"):
        ferry.register_backend(name, Plain())


def variant(**methods):
    return ferry.register_backend(fresh_name(), type("Variant", (Plain,), methods))


def test_a_backend_in_python_must_be_whole():
    with pytest.raises(TypeError, match="does not derive"):
        ferry.register_backend(fresh_name(), object())
    with pytest.raises(ferry.DeviceError, match="lacks device_count"):
        ferry.register_backend(fresh_name(), ferry.Backend())
    with pytest.raises(ferry.DeviceError, match="has pin but lacks unpin"):
        variant(pin=lambda *_: None)


def test_what_a_backend_in_python_gets_wrong_is_an_error_that_names_it(caplog):
    assert "ZeroDivisionError" in variant(device_count=lambda _: 1 / 0).unavailable_reason()
    for allocate, reason in [(lambda *_: None, "allocate failed"), (lambda *_: 0, "with null")]:
        with pytest.raises(ferry.DeviceError, match=reason):
            variant(allocate=allocate).empty(1)
    with pytest.raises(ferry.DeviceError, match="copy failed: KeyError"):
        filled(variant(copy=lambda *_: {}[0]).name, NEW)
    assert variant(current_device=lambda _: 1 / 0).current_device() == 0
    assert "current_device raised" in caplog.text


def test_a_device_with_anothers_uuid_is_not_taken_for_it(q):
    twin = ferry.DeviceProperties("A twin", bytes(16), 1 << 30)
    backend = variant(device_count=lambda _: 2, properties=lambda *_: twin)
    with pytest.raises(ferry.DeviceError, match=f"{backend.name}:0 the same UUID"):
        q.put(backend.empty(1, device=1))


def test_the_current_device_follows_the_vendors_own_runtime():
    theirs = [0]
    backend = variant(
        device_count=lambda _: 2,
        set_device=lambda _, device: theirs.append(device),
        current_device=lambda _: theirs[-1],
    )
    backend.set_device(1)
    assert theirs[-1] == 1
    theirs.append(0)
    assert (backend.Worker.current_device(), backend.current_device()) == (0, 0)
