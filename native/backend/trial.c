#include "backend/trial.h"

npu_status trial_run(npu_provider *provider, npu_order request, npu_plan *plan, npu_abort abort) {
    npu_runtime *runtime = provider->runtime;
    npu_bundle *bundle = &provider->cache.bundle;
    request.want = (npu_want){WANT_BATCH, {.tokens = 1, .lanes = WIRE_TRIAL_LANES}};
    if (bundle->role != BUNDLE_READING || bundle->has_passed_trial || runtime->mode != NPU_RUN) return NPU_OK;
    if (!plan_choose(plan, &request.want.bucket, 1)) return NPU_OK;

    NPU_TRY(provider_plan(provider, &request, PROVIDE_STORED, abort, &plan));
    npu_program *program = plan_choose(plan, &request.want.bucket, 1);
    uint64_t dispatches = runtime->counters.dispatches; // which count the model's alone
    npu_status status = program_execute(runtime, plan, program, NULL, 0, abort);
    runtime->counters.dispatches = dispatches;
    runtime->overflowed = NULL;
    bundle->has_passed_trial = !status;
    if (!npu_is(status, NPU_OVERFLOW)) return status;
    NPU_FORMAT(bundle->misfit, "%s", "this NPU misreads negative scales, so it needs --scales positive");
    return NPU_OK;
}
