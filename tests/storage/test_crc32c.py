import random

import pytest

from tensorsmith.storage.crc32c import combine, crc32c

pytestmark = pytest.mark.usefixtures("instruction_set")


def test_the_examples_of_rfc_3720():
    examples = {bytes(32): 0x8A9136AA, b"\xff" * 32: 0x62A8AB43, bytes(range(32)): 0x46DD794E, b"123456789": 0xE3069283}
    assert {data: crc32c(data) for data in examples} == examples


def test_two_stretches_combine_to_the_whole():
    data = memoryview(random.Random(0).randbytes(100_003))
    for cut in (0, 1, 7, 50_000, len(data) - 1, len(data)):
        assert combine(crc32c(data[:cut]), crc32c(data[cut:]), len(data) - cut) == crc32c(data)
