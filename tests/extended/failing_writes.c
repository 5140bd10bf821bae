// Preloaded, it makes the DRILL_FAIL_AT-th write under DRILL_ROOT fail as on a full disk.
// Each write under that directory adds a line to the file DRILL_TRACE.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int count;

static int fails(const char *what, const char *path) {
  const char *root = getenv("DRILL_ROOT");
  if (!root || strncmp(path, root, strlen(root))) return 0;
  int number = __atomic_add_fetch(&count, 1, __ATOMIC_SEQ_CST);
  char line[PATH_MAX + 32];
  int length = snprintf(line, sizeof line, "%s %s\n", what, path + strlen(root));
  int trace = syscall(SYS_openat, AT_FDCWD, getenv("DRILL_TRACE"), O_WRONLY | O_APPEND | O_CREAT, 0600);
  syscall(SYS_write, trace, line, length);
  close(trace);
  if (number != atoi(getenv("DRILL_FAIL_AT"))) return 0;
  errno = ENOSPC;
  return 1;
}

static int fails_on(const char *what, int descriptor) {
  char link[32], path[PATH_MAX] = {0};
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return getenv("DRILL_ROOT") && readlink(link, path, sizeof path - 1) > 0 && fails(what, path);
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t write(int to, const void *data, size_t size) {
  return fails_on("write", to) ? -1 : syscall(SYS_write, to, data, size);
}

size_t fwrite(const void *data, size_t size, size_t items, FILE *to) {
  return size && items && fails_on("write", fileno(to)) ? 0 : REAL(fwrite)(data, size, items, to);
}

int fsync(int to) { return fails_on("sync", to) ? -1 : REAL(fsync)(to); }

int mkdir(const char *path, mode_t mode) {
  return access(path, F_OK) && fails("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

int rename(const char *old, const char *path) {
  return fails("rename", path) ? -1 : REAL(rename)(old, path);
}

int renameat2(int from, const char *old, int to, const char *path, unsigned flags) {
  return fails("exchange", path) ? -1 : REAL(renameat2)(from, old, to, path, flags);
}

int link(const char *old, const char *path) {
  return fails("link", path) ? -1 : REAL(link)(old, path);
}

FILE *fopen(const char *path, const char *mode) {
  return *mode != 'r' && fails("create", path) ? NULL : REAL(fopen)(path, mode);
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  mode_t mode = va_arg(rest, mode_t);
  va_end(rest);
  return flags & O_CREAT && fails("create", path) ? -1 : REAL(open64)(path, flags, mode);
}
