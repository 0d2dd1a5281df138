"""Huawei's Ascend NPUs, through AscendCL. Not yet run on CANN."""
