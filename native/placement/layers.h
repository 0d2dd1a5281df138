// Finds, from dataflow alone, where a snapshot can be cut between two layers or two halves of one.
// Nodes are counted from the snapshot's first, and a matrix is known by the address of its bytes.
#pragma once

#include "ggml/snapshot.h"

// The first matrix of the last such part that starts within this share of the weights, or NULL if it has no matrix.
npu_status layers_find_end(const npu_snapshot *s, double share, const void **matrix);
// SIZE_MAX if no node reads it.
size_t layers_first_reader(const npu_snapshot *s, const void *matrix);
// How many nodes go with the matrices before the one that this node reads. It is 0 if there are no such matrices.
npu_status layers_cut_before(const npu_snapshot *s, size_t node, size_t *cut);
