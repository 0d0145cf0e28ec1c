// nccl.h includes this, and uses none of it.
