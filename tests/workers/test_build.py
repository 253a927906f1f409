"""Which kernels the build writes for a platform."""

import shutil
import subprocess

import pytest

from tilemul_workers._generator import build


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C preprocessor")
@pytest.mark.parametrize(
    ("platform", "macro", "kernel"), [("arm64", "__aarch64__", "neon"), ("x86_64", "__x86_64__", "avx2")]
)
def test_each_half_of_a_universal_build_is_that_machines_own_build(
    platform, macro, kernel, tmp_path, monkeypatch
):
    def compiler_sees(platform):
        monkeypatch.setattr("sysconfig.get_platform", lambda: f"macosx-11.0-{platform}")
        (folder := tmp_path / platform).mkdir()
        build._write_sources(folder, ())
        texts = [path.read_text() for path in sorted(folder.iterdir()) if path.name != "binding.c"]
        source = "\n".join(texts).replace("#include", "include").replace("#pragma", "pragma")
        command = ["cc", "-E", "-P", "-w", "-undef", f"-D{macro}", "-"]
        return subprocess.run(
            command, input=source, capture_output=True, text=True, check=True
        ).stdout.split()

    seen = compiler_sees("universal2")
    assert f"tm_{kernel}_f32" in seen
    assert seen == compiler_sees(platform)
