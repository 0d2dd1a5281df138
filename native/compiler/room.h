// Whether a plan fits the device, the compiler's memory and the disk, and what would fit if it does not.
#pragma once

#include "cache/cache.h"
#include "compiler/order.h"

// What llama.cpp's -ngl and -c divide.
typedef struct {
    npu_demand all;
    uint64_t head_size; // of the graphs after the last layer
    uint64_t layers, cells;
} room_model;

// Of the device that the cache's graphs are for. A simulator that only plans stands for an NPU.
npu_capacity room_capacity(const npu_cache *cache, npu_mode mode);
// Of the shards that are marked as wanted.
room_model room_model_of(const npu_order *order, const npu_plan *plan);
// The largest -ngl and -c with which it fits beside `others`, or 0.
uint64_t room_layers(const npu_capacity *capacity, const room_model *model, npu_demand others);
uint64_t room_cells(const npu_capacity *capacity, const room_model *model, npu_demand others);
// A sentence that gives those.
const char *room_advice(const npu_capacity *capacity, const room_model *model, npu_demand others, char text[128]);

// Fails with NPU_NO_ROOM unless the wanted shards fit beside all else that the process holds. It gives no advice.
npu_status room_check_device(const npu_cache *cache, const npu_order *order, const npu_plan *plan);
// Before compiling. `is_missing` tells which of the plan's shards are still to be compiled.
npu_status room_check(const npu_cache *cache, const npu_order *order, npu_plan *plan, const bool *is_missing);
