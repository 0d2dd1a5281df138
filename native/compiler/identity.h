// The digest of all that a compiled graph depends on, besides the graph. Every key in the cache starts from it.
#pragma once

#include "compiler/provider.h"

// Nothing may be compiled or stored under an identity that was only guessed, because Python could not start.
npu_status identity_confirm(npu_provider *provider);
