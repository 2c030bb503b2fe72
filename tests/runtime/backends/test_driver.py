"""Finding NVIDIA's and AMD's cards, and what is said when that fails."""

import sys
from types import SimpleNamespace

import pytest
from emulator.fake_cupy import Machine
from hotcold.runtime.backends.gpu import driver

NVIDIA, AMD = ("libcuda", "nvcuda"), ("/somewhere/lib/libamdhip64",)


@pytest.fixture
def install(monkeypatch):
    """Drivers whose libraries start so, and a CuPy built for CUDA, for ROCm, or none."""

    def install(libraries, cupy):
        def open_library(name):
            if not name.startswith(libraries):
                raise OSError(name)

        machine = Machine(2**30)
        machine.cupy.cuda.runtime.is_hip = cupy == "ROCm"
        monkeypatch.setenv("ROCM_HOME", "/somewhere")
        monkeypatch.setattr(driver, "ctypes", SimpleNamespace(CDLL=open_library))
        monkeypatch.setitem(sys.modules, "cupy", cupy and machine.cupy)
        monkeypatch.setitem(sys.modules, "cupyx", machine.cupyx)
        return machine

    return install


@pytest.mark.parametrize(
    ("libraries", "cupy", "message"),
    [
        ((), "CUDA", "No NVIDIA driver was found, nor AMD's"),
        (NVIDIA, None, "cannot be imported.*cuda13 extra"),
        (AMD, None, "cannot be imported.*rocm extra"),
        (AMD, "CUDA", "built for CUDA, and this machine has ROCm.*rocm extra"),
        (NVIDIA, "ROCm", "built for ROCm, and this machine has CUDA.*cuda13 extra"),
    ],
)
def test_the_remedy_suits_the_driver(install, libraries, cupy, message):
    install(libraries, cupy)
    with pytest.raises(driver.CudaUnavailable, match=message):
        driver.find_cards()


@pytest.mark.usefixtures("emulate")
@pytest.mark.parametrize("libraries", [AMD, AMD + NVIDIA])
def test_an_amd_card_is_found_and_its_memory_clock_is_not_believed(install, libraries):
    machine = install(libraries, "ROCm")
    machine.properties |= {"name": b"Instinct MI210", "gcnArchName": b"gfx90a:sramecc+:xnack-"}
    assert driver.find_cards() == [driver.Card("Instinct MI210", 2**30, 2**30, "gfx90a", 0)]
    assert "-std=c++17" in machine.options
    assert driver.versions()["platform"] == "ROCm"


@pytest.mark.parametrize(
    ("kilohertz", "bits", "published"),
    [(10_501_000, 384, 1008e9), (14_001_000, 512, 1792e9), (7_501_000, 192, 360e9)],
    ids=["RTX 4090", "RTX 5090", "RTX 3060"],
)
def test_an_nvidia_card_tells_its_bandwidth(emulate, kilohertz, bits, published):
    emulate(2**30).properties |= {"memoryClockRate": kilohertz, "memoryBusWidth": bits}
    assert driver.find_cards()[0].peak_bytes_per_second == pytest.approx(published, rel=0.001)
