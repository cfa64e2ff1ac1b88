import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import adder, assert_close, doubler, noise
from onnx_models import dense
from support import HOST_PROVIDER, run

import qnn_exec as qe
import sharedmem as sm
from qnn_exec._cli import compare, input_files, input_list, main
from qnn_exec._model.specs import make_spec


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output, errors = capsys.readouterr()
        assert errors.count("\n") == (status != 0)
        return errors or (json.loads(output) if "--json" in arguments else output)

    return call


def command(*arguments, **options):
    return run(sys.executable, "-m", "qnn_exec", *arguments, **options)


def test_help_and_usage_errors(capsys):
    for name in ("demo", "doctor", "inspect", "compile", "run", "compare", "profile"):
        with pytest.raises(SystemExit, match="0"):
            main([name, "--help"])
        assert "--json" in capsys.readouterr().out
    assert command("compare", "m", "--runs", "0", status=2).stderr.count("\n") == 1


def test_demo(cli):
    report = cli("demo", "--json")
    assert report["ok"] and report["backend"].startswith("sim")
    assert [run["routes"]["x"] for run in report["runs"]] == [
        "registered",
        "by address (ordinary memory)",
        "copied (dtype)",
    ]


def test_the_demo_is_quantized_for_an_soc_without_floats(cli):
    assert "quantized because the QCS6490" in cli("demo", "--soc", "QCS6490")
    report = cli("demo", "--soc", "QCS6490", "--json")
    assert report["ok"] and report["runs"][0]["routes"] == {"x": "registered", "y": "registered"}


def test_doctor():
    checks = {check["check"]: check for check in json.loads(command("doctor", "--selftest", "--json").stdout)["checks"]}
    assert (
        checks["selftest"]["ok"] and checks[f"provider {HOST_PROVIDER}"]["ok"] and not checks["provider rpcmem"]["ok"]
    )
    assert all(check["advice"] for check in checks.values() if not check["ok"])
    assert "nothing was registered" in command("doctor", "--selftest", "--backend", "htp", status=1).stdout
    assert "FAIL  shared memory" in command("doctor", env={"SHAREDMEM_PROVIDER": "rpcmem"}, status=1).stdout


def test_inspect_and_compile_each_kind(cli):
    qe.Program([adder("one"), adder("two")]).save("m.qnnp")
    dense("m.onnx", noise(16, 8))
    assert cli("inspect", "m.onnx", "--json")["graphs"][0]["inputs"] == [
        {"name": "in/x:0", "shape": ["batch", 16], "dtype": "float32"}
    ]
    assert "graph two" in cli("inspect", "m.qnnp")
    cli("compile", "m.qnnp", "-o", "m.bin", "--soc", "sm8550", "--vtcm-mb", "2")
    report = cli("inspect", "m.bin", "--json")
    assert (report["soc"], [(graph["name"], graph["vtcm_mb"]) for graph in report["graphs"]]) == (
        "SM8550",
        [("one", 2), ("two", 2)],
    )
    assert "--graph" in cli("compare", "m.bin", status=1)
    cli("compile", "m.onnx", "-o", "o.bin", "--shape", "in/x:0=2,16")
    assert "float32[2, 8]" in cli("inspect", "o.bin")
    noise(2, 16).tofile("x.raw")
    assert cli("run", "o.bin", "x.raw", "-o", "out", "--json")["runs"][0]["out/y:0"]["file"] == os.path.join(
        "out", "Result_0", "out_y_0.npy"
    )
    for arguments, said in (
        (["inspect", "absent"], "absent"),
        (["inspect", __file__], "not a QNN"),
        (["compile", "m.bin", "-o", "x"], "compiled already"),
        (["compile", "m.qnnp", "-o", "m.qnnp"], "replace the model"),
    ):
        assert said in cli(*arguments, status=1)


@pytest.mark.parametrize(
    "inputs", [["a.npy", "b.raw"], ["b=b.raw", "a:=a.npy"], ["both.npz"], ["--backend", "sim", "a.npy", "b.raw"]]
)
def test_run_reads_straight_into_shared_memory(cli, adder_file, inputs):
    a, b = noise(64), noise(64, seed=1)
    np.save("a.npy", a), b.tofile("b.raw"), np.savez_compressed("both.npz", b=b, a=a)
    report = cli("run", adder_file, *inputs, "--backend", "sim", "-o", "out", "--json")
    assert_close(np.load("out/Result_0/y.npy"), a + b)
    assert (report["copied_bytes"], report["by_address_bytes"], report["registered_bytes"]) == (0, 0, 768)


def test_run_with_an_input_list(cli):
    qe.Program(doubler(count=2)).save("m.qnnp")
    for seed in range(2):
        noise(64, seed=seed).tofile(f"{seed}.raw")
    Path("list.txt").write_text("%y1\n0.raw 1.raw\nx1:=0.raw x0:=1.raw\n")
    cli("run", "m.qnnp", "--input_list", "list.txt", "--output_dir", "out", "--output-format", "raw")
    assert sorted(map(Path.as_posix, Path("out").rglob("*.raw"))) == ["out/Result_0/y1.raw", "out/Result_1/y1.raw"]
    assert_close(np.fromfile("out/Result_1/y1.raw", "float32"), 2 * noise(64))


@pytest.fixture
def listed():
    Path("set/my data").mkdir(parents=True)
    for name in ("a.raw", "b.raw", "my data/é.raw"):
        Path("set", name).touch()

    def read(text, inputs=("a", "b")):
        Path("set/list.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return [
            [Path(run[name]).as_posix() for name in inputs]
            for run in input_list.read(Path("set/list.txt"), inputs, ["y"]).runs
        ]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "set/a.raw set/b.raw",
        "a.raw\tb.raw  \r\n\r\n",
        "\ufeff# my inputs\nb:=b.raw a:=a.raw\n# the end\n",
        "#y\na := a.raw   b := 'b.raw' # first\n",
        'a:="a.raw"\u00a0b:=.\\b.raw\r',
        "a.raw b.raw\r\n".encode("utf-16"),
    ],
)
def test_lists_as_people_type_and_save_them(listed, text):
    assert listed(text) == [["set/a.raw", "set/b.raw"]]


def test_paths_with_spaces(listed):
    assert (
        listed('"my data/é.raw" b.raw'.encode("cp1252"))[0][0]
        == listed("a:=my data\\é.raw", ["a"])[0][0]
        == "set/my data/é.raw"
    )


@pytest.mark.parametrize(
    "text",
    [
        "John's/cat.raw Ann\u2019s/cat.raw",
        "a:=John's/cat.raw b:=Ann\u2019s/cat.raw",
        '"John\'s/cat.raw" \u2018Ann\u2019s/cat.raw\u2019',
        "a:='John's/cat.raw' b:=\u201cAnn\u2019s/cat.raw\u201d",
    ],
)
def test_an_apostrophe_in_a_path_opens_no_quotation(listed, text):
    for folder in ("set/John's", "set/Ann\u2019s"):
        Path(folder).mkdir(), Path(folder, "cat.raw").touch()
    assert listed(text) == [["set/John's/cat.raw", "set/Ann\u2019s/cat.raw"]]


def test_partial_quotes_and_decomposed_accents(listed):
    assert listed("'my data'/e\u0301.raw b.raw")[0][0] == "set/my data/é.raw"


def test_accents_under_an_ascii_locale():
    b = qe.GraphBuilder()
    b.output(b.op("Relu", [b.input("entrée", 64, "float32")], 64, name="sortié"))
    qe.compile(b).save("m.bin"), noise(64).tofile("café.raw"), Path("list.txt").write_text("café.raw", "utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    for folder, inputs in (("listed", ["--input_list", "list.txt"]), ("named", ["entrée=café.raw"])):
        assert "sorti" in command("run", "m.bin", *inputs, "-o", folder, env=ascii_locale).stdout
        assert_close(np.load(f"{folder}/Result_0/sortié.npy"), np.maximum(noise(64), 0))


def test_long_and_clashing_output_names_get_files_that_tell_them_apart(cli):
    layers, b = "/model/decoder/layers.11/self_attention/output_projection/", qe.GraphBuilder()
    names = [f"{layers}key", f"{layers}value", *(f"{'é' * 200}{n}{'x' * 200}end" for n in range(2)), "y", "Y"]
    names += [f"a{chr(0x2190 + n)}" for n in range(260)]
    x = b.input("x", 1, "int32")
    b.output(*(b.op("ElementWiseAdd", [x, b.constant(f"c{n}", [n])], 1, name=name) for n, name in enumerate(names)))
    qe.Program(b).save("m.qnnp"), np.save("x.npy", np.zeros(1, "int32"))
    (result,) = cli("run", "m.qnnp", "x.npy", "-o", "out", "--json")["runs"]
    files = [result[name]["file"] for name in names]
    assert [np.load(file).item() for file in files] == list(range(len(names)))
    assert len({file.lower() for file in files}) == len(names)
    assert files[1].endswith(os.sep + "_model_decoder_layers.11_self_attention_output_projection_value.npy")
    assert os.sep + "ééé" in files[2] and files[2].endswith("xxend.npy")


@pytest.mark.needs("proc")
def test_a_model_from_a_pipe(adder_file):
    qe.Program(adder()).save("m.qnnp"), dense("m.onnx", noise(64, 8), batch=1), noise(64).tofile("x.raw")
    for model, inputs in ((adder_file, 2), ("m.qnnp", 2), ("m.onnx", 1)):
        with subprocess.Popen(["cat", model], stdout=subprocess.PIPE) as pipe:
            assert "float32[" in command("run", "/dev/stdin", *["x.raw"] * inputs, stdin=pipe.stdout).stdout


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a.raw b.raw\na.raw", "line 2: 1 files for the 2 inputs"),
        ("a:=a.raw c:=b.raw", "'c' is unknown"),
        ("a:=a.raw a:=b.raw", "given twice"),
        ("a:=a.raw b.raw", "has no input name"),
        ("a:=a.raw", r"no file is given for the inputs \['b'\]"),
        ("a.raw c.raw", "no file 'c.raw'"),
        ('"a.raw b.raw', "line 1.*quotation"),
        ("%z\na.raw b.raw", "names outputs"),
        ("\n# nothing\n", "no inputs"),
    ],
)
def test_bad_lists_name_the_line(listed, text, said):
    with pytest.raises(ValueError, match=said):
        listed(text)


def test_input_files():
    def read(path, dtype="float32", raw=None):
        array = input_files.read(Path(path), make_spec("x", (2, 3), dtype, None), raw, True)
        assert sm.is_shared(array)
        return array.tolist()

    values = np.arange(6, dtype="float32").reshape(2, 3)
    np.save("fortran.npy", np.asfortranarray(values)), np.savez("unnamed.npz", values), values.tofile("floats.raw")
    assert (
        read("fortran.npy")
        == read("unnamed.npz")
        == read("floats.raw", "uint8")
        == read("floats.raw", "int32", "float32")
        == values.tolist()
    )
    np.save("objects.npy", values.astype(object)), Path("cut.npy").write_bytes(Path("fortran.npy").read_bytes()[:-1])
    Path("short.raw").write_bytes(bytes(23)), Path("text.npz").write_text("text")
    for arguments, said in (
        (["floats.raw", "int32"], "could be int32 or float32"),
        (["short.raw"], "has 23 bytes"),
        (["cut.npy"], "truncated"),
        (["objects.npy"], "Python objects"),
        (["text.npz"], "zip"),
    ):
        with pytest.raises(ValueError, match=said):
            read(*arguments)


def test_compare(cli, adder_file):
    np.savez("inputs.npz", a=np.ones(64), b=noise(64))
    report = cli("compare", adder_file, "inputs.npz", "--runs", "5", "--json")
    assert (report["ordinary"]["by_address_bytes"], report["registered"]["by_address_bytes"]) == (768, 0)
    assert (
        report["outputs_agree"]
        and len(report["registered"]["quartile_seconds"]) == 2
        and "simulation" in report["backend"]
    )
    assert "both went by address" in cli("compare", adder_file, "--backend", "htp")


def test_compare_claims_nothing_within_the_noise():
    def verdict(ordinary, registered):
        return compare._verdict({"ordinary": list(ordinary), "registered": list(registered)}, True)

    random, drifting = np.random.default_rng(0), np.linspace(1, 3, 30)
    assert "noise" in verdict(drifting * 1.182, drifting)  # Every pair agrees, but the quartiles overlap.
    for runs in (1, 5, 10, 30):
        assert all("noise" in verdict(*random.lognormal(0, 0.3, (2, runs))) for _ in range(100))
    steady = random.normal(1, 0.01, 30)
    assert "20.0% more time" in verdict(steady * 1.2, steady) and "20.0% less" in verdict(steady * 0.8, steady)


def test_profile_runs_an_unchanged_script():
    shutil.copy(Path(__file__).with_name("scripts") / "copy_and_exit.py", "script.py")
    result = command("profile", "--json", "-o", "p.html", "script.py", "--json", "x", status=3)
    assert result.stderr == "__main__ ['script.py', '--json', 'x']\n" and Path("p.html").exists()
    assert [(row["filename"], row["lineno"], row["nbytes"]) for row in json.loads(result.stdout)["tensors"]] == [
        ("script.py", 5, 3)
    ]
    Path("script.py").write_text("1 / 0")
    result = command("profile", "script.py", status=1)
    assert "no run" in result.stdout and "ZeroDivisionError" in result.stderr and "runpy" not in result.stderr
