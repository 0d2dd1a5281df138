// What a task's threads do: find the signature, plan, and compile the missing shards.
#pragma once

// The task's own thread.
void *task_run(void *task);
