/* As much of NVML as pynvml needs for Dask, dask-cuda and prefect-hetero.
 *
 * SIMULATED_GPUS        The bytes of each GPU, with commas between them.
 * SIMULATED_STATE       A folder with a file INDEX-PID for each CUDA context. The file's size is
 *                       the memory that this process holds on that GPU.
 * SIMULATED_CUDA        The newest CUDA that the driver runs, such as 12080. By default 13000.
 * SIMULATED_CAPABILITY  The compute capability, such as 70. By default 90.
 * SIMULATED_MIG         If set, the process is in a container that has half of each GPU as a MIG
 *                       instance, and may not look at the GPU itself.
 */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7 };
enum { MIG_BIT = 0x100, MOST_PROCESSES = 256 };

/* A handle is the GPU's index plus one, with MIG_BIT for its instance. */
typedef long Handle;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long used; unsigned instance, compute; } Process;

static int index_of(Handle gpu) { return (gpu & ~MIG_BIT) - 1; }

static long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

/* Zero if there is no such GPU. */
static unsigned long long bytes_of(int index) {
  const char *rest = getenv("SIMULATED_GPUS");
  for (; rest && index > 0; index--) {
    rest = strchr(rest, ',');
    if (rest) rest++;
  }
  return rest ? strtoull(rest, NULL, 10) : 0;
}

static unsigned list_processes(Handle gpu, Process *found) {
  unsigned count = 0;
  DIR *folder = opendir(getenv("SIMULATED_STATE"));
  if (!folder) return 0;
  for (struct dirent *file; count < MOST_PROCESSES && (file = readdir(folder));) {
    int index, pid;
    struct stat status;
    if (sscanf(file->d_name, "%d-%d", &index, &pid) == 2 && index == index_of(gpu) &&
        kill(pid, 0) == 0 && fstatat(dirfd(folder), file->d_name, &status, 0) == 0)
      found[count++] = (Process){pid, status.st_size};
  }
  closedir(folder);
  return count;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  *version = setting("SIMULATED_CUDA", 13000);
  return OK;
}

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, setting("SIMULATED_CUDA", 13000) < 13000 ? "570.00" : "580.00");
  return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  for (*count = 0; bytes_of(*count); ++*count) {}
  return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) {
  *gpu = index + 1;
  return bytes_of(index) ? OK : INVALID;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *gpu) {
  char kind[4];
  int index;
  if (sscanf(uuid, "%3s-00000000-0000-0000-0000-%d", kind, &index) != 2 || !bytes_of(index))
    return NOT_FOUND;
  *gpu = (index + 1) | (strcmp(kind, "MIG") ? 0 : MIG_BIT);
  return OK;
}

int nvmlDeviceGetUUID(Handle gpu, char *text, unsigned size) {
  const char *kind = gpu & MIG_BIT ? "MIG" : "GPU";
  snprintf(text, size, "%s-00000000-0000-0000-0000-%012d", kind, index_of(gpu));
  return OK;
}

int nvmlDeviceGetIndex(Handle gpu, unsigned *index) {
  *index = index_of(gpu);
  return OK;
}

int nvmlDeviceGetName(Handle gpu, char *text, unsigned size) {
  snprintf(text, size, "Simulated %lluGB", bytes_of(index_of(gpu)) >> 30);
  return OK;
}

int nvmlDeviceGetCudaComputeCapability(Handle gpu, int *major, int *minor) {
  *major = setting("SIMULATED_CAPABILITY", 90) / 10;
  *minor = setting("SIMULATED_CAPABILITY", 90) % 10;
  return gpu & MIG_BIT ? INVALID : OK;
}

int nvmlDeviceGetMemoryInfo(Handle gpu, Memory *memory) {
  if (getenv("SIMULATED_MIG") && !(gpu & MIG_BIT)) return NO_PERMISSION;
  Process processes[MOST_PROCESSES];
  memory->total = bytes_of(index_of(gpu)) / (gpu & MIG_BIT ? 2 : 1);
  memory->used = 0;
  for (unsigned i = list_processes(gpu, processes); i > 0; i--) memory->used += processes[i - 1].used;
  memory->free = memory->used < memory->total ? memory->total - memory->used : 0;
  return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *count, Process *found) {
  Process processes[MOST_PROCESSES];
  unsigned room = *count;
  *count = list_processes(gpu, processes);
  if (*count > room) return TOO_SMALL;
  if (*count) memcpy(found, processes, *count * sizeof(Process));
  return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(Handle gpu, unsigned *count, Process *found) {
  return nvmlDeviceGetComputeRunningProcesses_v3(gpu, count, found);
}

int nvmlDeviceGetUtilizationRates(Handle gpu, unsigned *rates) {
  rates[0] = rates[1] = 0;
  return OK;
}

int nvmlDeviceGetCpuAffinity(Handle gpu, unsigned words, unsigned long *cores) {
  memset(cores, 0xff, words * sizeof(unsigned long));
  return OK;
}

int nvmlDeviceGetMigMode(Handle gpu, unsigned *current, unsigned *pending) {
  *current = *pending = 1;
  return gpu & MIG_BIT ? INVALID : getenv("SIMULATED_MIG") ? OK : NOT_SUPPORTED;
}

int nvmlDeviceIsMigDeviceHandle(Handle gpu, unsigned *answer) {
  *answer = (gpu & MIG_BIT) != 0;
  return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle gpu, unsigned *count) {
  *count = 7;
  return OK;
}

/* The instance is not in the first slot, as is usual in a container. */
int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, unsigned slot, Handle *instance) {
  *instance = gpu | MIG_BIT;
  return slot == 2 ? OK : NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle instance, Handle *gpu) {
  *gpu = instance & ~MIG_BIT;
  return OK;
}
