import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_array_equal

import tilemul
from tests.quantized import assert_same
from tests.servers import TILEMUL
from tests.slow_product import SLOW_OPTIONS, slow_operand
from tilemul._contract.options import Options
from tilemul_service._cli import main
from tilemul_service._cli.flags import flag_name
from tilemul_service._settings import Settings

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.arange(12, dtype=np.float32).reshape(3, 4) - 5


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def offline(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, with no URL, in a folder that holds a.npy and b.npy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TILEMUL_URL", raising=False)
    monkeypatch.setenv("TILEMUL_DATA_DIR", str(tmp_path / "data"))
    np.save("a.npy", A)
    np.save("b.npy", B)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["tilemul", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def cli(offline, server, monkeypatch):
    monkeypatch.setenv("TILEMUL_URL", server.url)
    return offline


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("c.npy", np.load),
        ("c.csv", lambda path: np.loadtxt(path, delimiter=",")),
        ("c.mtx", scipy.io.mmread),
        ("c.json", lambda path: json.loads(Path(path).read_text())["data"]),
    ],
)
def test_matmul_writes_the_format_that_the_extension_names(cli, name, read):
    assert cli("matmul a.npy b.npy -o", name) == Ran(0, f"wrote {name}: 2 x 4 float32\n", "")
    assert_array_equal(read(name), A @ B)


def test_matmul_prints_csv_or_json(cli):
    assert_array_equal(np.loadtxt(cli("matmul a.npy b.npy").out.splitlines(), delimiter=","), A @ B)
    assert cli("matmul a.npy b.npy --json").json == {
        "shape": [2, 4],
        "dtype": "float32",
        "data": (A @ B).tolist(),
    }
    assert cli("matmul a.npy b.npy --top-k 1 --no-largest").json["indices"]["data"] == [[0], [0]]
    assert cli("matmul a.npy b.npy -o c.npy --json").json == {
        "path": "c.npy",
        "shape": [2, 4],
        "dtype": "float32",
    }


@pytest.mark.parametrize(
    "flags",
    ["--bias 1,2,3,-40 --clamp 0,", "--bias [1,2,3,-40] --clamp [0,null]", "--bias bias.csv --clamp 0,null"],
)
def test_vectors_come_as_lists_or_files(cli, flags):
    Path("bias.csv").write_text("1\n2\n3\n-40\n")
    result = cli(f"matmul a.npy b.npy --json --scale -2 {flags}").json["data"]
    assert_array_equal(result, np.maximum(-2 * A @ B + [1, 2, 3, -40], 0))


def test_notes_say_what_was_skipped_or_widened(cli):
    Path("x.csv").write_text("p,q,r\n1,0,0\n")
    ran = cli("matmul x.csv b.npy --out-dtype bfloat16 -o c.npy")
    assert re.fullmatch(r"note: a: .*line 1.*\nnote: .*float32.*\n", ran.err)
    assert_array_equal(np.load("c.npy"), B[:1], strict=True)


def test_put_ls_matmul_rm(cli):
    stored = cli("put b.npy --name cli-b --dtype float16 --json").json
    assert (stored["shape"], stored["dtype"]) == ([3, 4], "float16")
    assert re.search(rf"^cli-b +3 x 4 +float16 +24 B +{stored['id']}$", cli("ls").out, re.MULTILINE)
    assert cli("matmul a.npy cli-b --store-as cli-c --json").json["name"] == "cli-c"
    assert cli("matmul cli-c cli-c --transpose-b --json").json["data"] == (A @ B @ (A @ B).T).tolist()
    assert cli("rm cli-b cli-slip").code == 1
    assert cli("rm cli-b cli-c").out == "deleted cli-b\ndeleted cli-c\n"
    assert not {"cli-b", "cli-c"} & {matrix["name"] for matrix in cli("ls --json").json}


@pytest.mark.parametrize("named_by", ["TILEMUL_URL", "TILEMUL_DATA_DIR"])
def test_what_is_both_a_file_and_a_name_is_refused(offline, tm, server, monkeypatch, named_by):
    monkeypatch.setenv(named_by, server.url if named_by == "TILEMUL_URL" else str(server.data_dir))
    tm.put(B + 1, "cli-twin.npy")
    np.save("cli-twin.npy", B)
    assert "both a file and a stored name" in offline("matmul a.npy cli-twin.npy").err


def test_prune(cli, tm):
    tm.prune()
    old = tm.put(A + 901, "cli-pruned")
    tm.put(A + 902, "cli-pruned")
    assert cli("prune").out.startswith("removed 1 matrix, and freed ")
    assert old not in tm.matrices()
    assert cli("prune --json").json == {"matrices": 0, "bytes": 0}


def test_explain(cli):
    plan = cli("explain a.npy b.npy --kernel portable --json").json
    assert plan["kernel"].startswith("portable")
    assert plan["kernel"] in cli("explain a.npy b.npy --kernel portable").out


def test_jobs(cli, tm):
    done, x = tm.submit(A, B), slow_operand(tm)
    slow = tm.submit(x, x, **SLOW_OPTIONS)
    assert cli("jobs --cancel --json", slow.id).json["state"] == "cancelled"
    assert cli("jobs -o c.npy --trace trace.json", done.id).code == 0
    assert_array_equal(np.load("c.npy"), A @ B)
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    assert re.search(rf"^{done.id} +succeeded +100% .* 2 x 4 float32$", cli("jobs").out, re.MULTILINE)
    assert [job["id"] for job in cli("jobs --json").json[:2]] == [slow.id, done.id]
    assert re.search(rf"^{done.id} .* inline@inline ", cli("jobs", done.id[:8]).out, re.MULTILINE)
    assert re.search(rf"^{slow.id} .* (\S+)@\1\.T ", cli("jobs", slow.id[:8]).out, re.MULTILINE)


def test_status_finds_the_server_on_the_data_folder(offline, server, tm):
    assert "no server is running" in offline("status").err
    assert offline("status --json --data-dir", server.data_dir).json["url"] == server.url
    assert str(tm.cluster().workers[0].pid) in offline("status --url", server.url).out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("matmul a.npy a.npy -o c.npy", "3"),
        ("matmul a.npy absent.npy", "neither a file nor a stored matrix"),
        ("matmul a.npy short.npy -o c.npy", "truncated"),
        ("matmul a.npy pickled.npy", "pickle"),
        ("matmul a.npy b.npy --bais 1", "--bias"),
        ("matmul a.npy b.npy --bias absent.npy", "--bias: cannot read"),
        ("matmul a.npy b.npy --top-k many", "top_k"),
        ("matmul a.npy b.npy --top-k 1 -o c.npy", "several arrays"),
        ("matmul a.npy b.npy -o c.xlsx", ".csv"),
        ("matmul a.npy b.npy -o absent/c.npy", "folder"),
        ("matmul a.npy \x1b[2J[bold]", "[bold]"),
        ("put b.npy --name matmul", "reserved"),
        ("jobs absent", "absent"),
        ("ls --url ftp://localhost", "URL"),
        ("serve --workers 0", "--workers"),
        ("worker", "--ray-address"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_file(cli, line, words):
    Path("short.npy").write_bytes(Path("b.npy").read_bytes()[:-4])
    np.save("pickled.npy", np.array([{}]))
    before = set(Path().iterdir())
    ran = cli(line)
    assert ran.code in (1, 2)
    assert re.fullmatch(r"error: [^\n\x1b]*\n", ran.err)
    assert words in ran.err
    assert set(Path().iterdir()) == before


def test_a_bad_variable_is_named(offline, monkeypatch):
    monkeypatch.setenv("TILEMUL_PORT", "tcp://127.0.0.1:80")  # as Kubernetes sets it
    monkeypatch.setenv("TILEMUL_HTTP_PORT", "eighty")
    assert offline("serve").err.startswith("error: TILEMUL_HTTP_PORT: ")


def test_the_port_variables_of_kubernetes_are_ignored(monkeypatch):
    for name in ("TILEMUL_HTTP_PORT", "TILEMUL_RAY_PORT"):
        monkeypatch.setenv(name, "tcp://127.0.0.1:80")
    monkeypatch.setenv("TILEMUL_MAX_JOBS", "7")
    settings = Settings()
    assert (settings.http_port, settings.ray_port, settings.max_jobs) == (8000, 6379, 7)


def test_check_names_the_damage_and_repair_saves_the_rest(offline, tmp_path):
    assert "not a data folder" in offline("check --repair").err
    root = tmp_path / "data"
    assert not root.exists()
    with tilemul.embedded(data_dir=root) as tm:
        docs, vectors = tm.create_collection("docs", 64), np.ones((3000, 64), np.float32)
        docs.upsert(range(3000), vectors)
        [damaged] = [path for path in root.glob("matrices/*") if path.stat().st_size > vectors.nbytes]
        docs.upsert(range(2900, 5900), 2 * vectors)
        tm.put(B, "b")
        for line in ("check", "check --repair"):
            assert "another client or server is using" in offline(line).err
    for line in ("check", "check data", "check --data-dir data", "check --repair"):
        assert offline(line).out.endswith("data is sound: 5 files, and 5,900 rows in collections\n")
    assert offline("check data --data-dir data").code == 2

    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\xbf")
    fault = f"collection docs: matrices/{damaged.name} is damaged;"
    ran = offline("check")
    assert (ran.code, ran.out, ran.err.count("\n")) == (1, f"{fault} in a repair, 2,900 rows are lost\n", 1)
    assert json.loads(offline("check --json").out)["rows_lost"] == 2900
    ran = offline("check --repair")
    assert (ran.code, ran.out.splitlines()[0]) == (0, f"{fault} 2,900 rows are lost")
    assert offline("check --json").json["findings"] == []
    assert len(list(root.glob(f"set-aside/*/{damaged.name}"))) == 1
    with tilemul.embedded(data_dir=root) as tm:
        assert tm.collection("docs").get(range(5900)).ids == list(range(2900, 5900))
        assert_array_equal(tm.matrix("b").download(), B)


def test_put_names_the_formats_in_its_help():
    ran = subprocess.run([*TILEMUL, "put", "--help"], check=True, capture_output=True, text=True)
    text = " ".join(ran.stdout.split())
    assert [name for name in ("Parquet", "Arrow IPC", "JSON Lines", "GloVe") if name not in text] == []


def test_help_loads_nothing_heavy():
    def imported(*arguments):
        command = [sys.executable, "-X", "importtime", *TILEMUL[1:], *arguments, "--help"]
        ran = subprocess.run(command, check=True, capture_output=True, text=True)
        assert "Examples:" in ran.stdout
        return set(ran.stderr.split())

    assert not {"numpy", "pydantic"} & imported()
    assert not {"numpy", "ray", "fastapi"} & imported("serve")
    assert not {"scipy", "ray", "fastapi"} & imported("matmul")


def test_every_setting_and_option_is_a_flag(offline):
    assert set(map(flag_name, Settings.model_fields)) <= set(re.findall(r"--[\w-]+", offline("serve -h").out))
    assert set(map(flag_name, Options.model_fields)) <= set(re.findall(r"--[\w-]+", offline("matmul -h").out))


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    listed = re.findall(r"^\| `(--[\w-]+)[^|]*\| `(TILEMUL_\w+)`", manual, re.MULTILINE)
    assert sorted(listed) == sorted(
        (flag_name(name), f"TILEMUL_{name.upper()}") for name in Settings.model_fields
    )


def test_put_quantizes_and_download_keeps_or_widens(cli, tm):
    weights = np.random.default_rng(0).normal(size=(5, 40))
    np.save("w.npy", weights)
    assert "4 bits in groups of 32" in cli("put w.npy --bits 4 --name cli-small").out
    assert cli("put w.npy --bits 8 --group-size row --asymmetric --name cli-small --json").json["bits"] == 8
    q = tilemul.quantize(weights, 8, None, symmetric=False)
    assert cli("download cli-small -o q.safetensors --json").json["shape"] == [5, 40]
    assert_same(tm.put("q.safetensors").download(), q)
    assert cli("download cli-small -o q.npy").code == 0
    assert_array_equal(np.load("q.npy"), q.dequantize(), strict=True)
    np.save("x.npy", x := weights[:2].astype(np.float32))
    assert cli("matmul x.npy cli-small --transpose-b --quantize-activations -o y.npy").code == 0
    assert_array_equal(np.load("y.npy"), tilemul.matmul(x, q.T, quantize_activations=True))
    assert "need --bits" in cli("put w.npy --group-size 16").err
    cli("put a.npy --name cli-plain")
    assert cli("download cli-plain").out == "0.0,1.0,2.0\n3.0,4.0,5.0\n"
