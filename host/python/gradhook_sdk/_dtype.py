"""The types of elements, under PyTorch's names."""

import enum


class DType(enum.Enum):
    """The type of a tensor's elements. The values are the codes in hook.wit."""

    float32 = 0
    float16 = 1
    bfloat16 = 2
    int32 = 3
    int64 = 4
    int8 = 5
    uint8 = 6
    float8_e4m3fn = 7
    float8_e5m2 = 8

    @property
    def is_floating_point(self) -> bool:
        return "float" in self.name

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


float32 = DType.float32
float16 = DType.float16
bfloat16 = DType.bfloat16
int32 = DType.int32
int64 = DType.int64
int8 = DType.int8
uint8 = DType.uint8
float8_e4m3fn = DType.float8_e4m3fn
float8_e5m2 = DType.float8_e5m2


def code(dtype: DType) -> int:
    if not isinstance(dtype, DType):
        raise TypeError(f"a dtype must be one such as gradhook_sdk.float32, and is {dtype!r}")
    return dtype.value
