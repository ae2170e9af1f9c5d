"""The installed C library, with the examples in each language. See scripts/check-embedded."""

import os
import shutil

import pytest
import whaam
from c_programs import ROOT, assert_personalised, compiled, run, write_files_for_calls
from helpers import DIGITS

VALGRIND = ["valgrind", "--quiet", "--error-exitcode=1", "--leak-check=full", "--fair-sched=yes"]
# A static hash table points into the middle of its memory, which Valgrind calls possibly lost.
VALGRIND += ["--errors-for-leak-kinds=definite,indirect", "--show-leak-kinds=definite,indirect"]
VALGRIND += [f"--suppressions={ROOT}/scripts/valgrind.supp"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run(ROOT / "scripts/install-c", folder, "--no-default-features")
    return folder


@pytest.fixture(scope="module")
def flags(prefix):
    environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    found = run("pkg-config", "--cflags", "--libs", "whaam", env=environment).split()
    return [*found, f"-Wl,-rpath,{prefix}/lib"]


@pytest.fixture
def arguments(tmp_path):
    """Those of an example called personalise."""
    shipped = tmp_path / "shipped.onnx"
    whaam.train(DIGITS / "model.onnx", DIGITS / "train.csv", out=shipped, epochs=4)
    return [shipped, DIGITS / "test.csv", tmp_path / "theirs.onnx"]


def copy_of(language, folder):
    return shutil.copytree(ROOT / "examples" / language, folder / language)


def test_the_library_is_small(prefix):
    size = (prefix / "lib/libwhaam.so").stat().st_size
    print(f"libwhaam.so has {size} bytes")
    assert size < 8_000_000


def test_cmake_builds_the_c_and_cpp_examples(prefix, arguments, tmp_path):
    built = tmp_path / "built"
    run("cmake", "-S", copy_of("c", tmp_path), "-B", built, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", built)
    assert_personalised(run(built / "personalise", *arguments))
    assert run(built / "gradients", arguments[0], 3).endswith("The model reads this as 3.\n")


def test_the_c_example_is_clean_under_valgrind(flags, arguments, tmp_path):
    program = compiled(copy_of("c", tmp_path) / "personalise.c", flags, tmp_path)
    assert_personalised(run(*VALGRIND, program, *arguments))


def test_failing_calls_are_clean_under_valgrind(flags, tmp_path):
    write_files_for_calls(tmp_path)
    program = compiled(ROOT / "tests/c/calls.c", flags, tmp_path)
    assert "feature 'text'" in run(*VALGRIND, program, ROOT, tmp_path)


def test_the_csharp_example(prefix, arguments, tmp_path):
    project = copy_of("csharp", tmp_path)
    # It needs no packages, so none are looked for.
    sources = "<configuration><packageSources><clear/></packageSources></configuration>"
    (project / "nuget.config").write_text(sources)
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "DOTNET_CLI_TELEMETRY_OPTOUT": "1",
        "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE": "1",
    }
    build = ["dotnet", "build", "--disable-build-servers", "-warnaserror", "--output", "built"]
    run(*build, cwd=project, env=environment)
    output = run("dotnet", project / "built/Personalise.dll", *arguments, env=environment)
    assert_personalised(output)


def test_the_java_example(prefix, arguments, tmp_path):
    jna = os.environ.get("JNA_JAR", "/usr/share/java/jna.jar")
    source = copy_of("java", tmp_path) / "Personalise.java"
    output = run("java", "-cp", jna, f"-Djna.library.path={prefix}/lib", source, *arguments)
    assert_personalised(output)
