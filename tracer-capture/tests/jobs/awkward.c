// Programs that are awkward to inject into: `awkward [GUARD...] BEHAVIOUR`. Each prints "ready",
// runs until SIGTERM, and exits with 0 only if it noticed nothing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <grp.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "failed: %s (errno %d)\n", #condition, errno), _exit(1)))
#ifndef SYS_clone3
#define SYS_clone3 435
#endif
#define IS(name) (strcmp(word, name) == 0)

static volatile sig_atomic_t done, signals;
static void on_term(int number) { done = 1; }
static void on_counted(int number) { signals++; }

static void ready(void) { CHECK(write(1, "ready\n", 6) == 6); }

static void compute(int rounds) {
  for (volatile int i = 0; i < rounds; i++) {}
}

// Sizes above the thread cache's, in one arena, so that nearly every call takes the same lock.
static void *allocate(void *seed_pointer) {
  unsigned seed = (size_t)seed_pointer;
  unsigned char *blocks[64] = {0};
  while (!done) {
    seed = seed * 1103515245 + 12345;
    unsigned char **block = &blocks[seed >> 26];
    CHECK(!*block || **block == seed >> 26);
    free(*block);
    *block = malloc(2000 + (seed >> 8) % 20000);
    **block = seed >> 26;
    compute(30);
  }
  return NULL;
}

static int visit(struct dl_phdr_info *info, size_t size, void *rounds) {
  compute((size_t)rounds);
  return 0;
}

static void *load_libraries(void *unused) {
  while (!done) {
    void *library = dlopen("libresolv.so.2", RTLD_NOW);
    CHECK(library);
    dl_iterate_phdr(visit, (void *)5000);
    CHECK(dlclose(library) == 0);
    compute(20000);
  }
  return NULL;
}

static int linger(struct dl_phdr_info *info, size_t size, void *unused) {
  ready();
  while (!done) usleep(1000);
  return 1;
}

static void together(void *(*work)(void *), int others) {
  pthread_t threads[8];
  for (size_t i = 0; i < others; i++) CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
  ready();
  work((void *)99);
  for (int i = 0; i < others; i++) pthread_join(threads[i], NULL);
}

// Spins with a known value in every register, the flags and the red zone. Returns 0 if all last.
long hold_registers(const void *pattern, void *vectors);
__asm__(
    ".text\n.intel_syntax noprefix\nhold_registers:\n.cfi_startproc\n"
    ".irp r, rbx, rbp, r12, r13, r14, r15\n push \\r\n .cfi_adjust_cfa_offset 8\n"
    " .cfi_rel_offset \\r, 0\n.endr\n"
    "push rsi\n.cfi_adjust_cfa_offset 8\n"
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n vmovdqu ymm\\n, [rdi + 32 * \\n]\n"
    " mov qword ptr [rsp - 8 - 8 * \\n], 100 + \\n\n.endr\n"
    ".set value, 1\n.irp r, rax,rbx,rdx,rsi,rdi,rbp,r8,r9,r10,r11,r12,r13,r14,r15\n"
    " mov \\r, value\n .set value, value + 1\n.endr\n"
    "mov ecx, 1000000\nstd\nstc\n2: dec ecx\njnz 2b\njnc 3f\n"
    ".set value, 1\n.irp r, rax,rbx,rdx,rsi,rdi,rbp,r8,r9,r10,r11,r12,r13,r14,r15\n"
    " cmp \\r, value\n jne 3f\n .set value, value + 1\n.endr\n"
    "mov rsi, [rsp]\n"
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n vmovdqu [rsi + 32 * \\n], ymm\\n\n"
    " cmp qword ptr [rsp - 8 - 8 * \\n], 100 + \\n\n jne 3f\n.endr\n"
    // With the direction flag still set, this moves rsi down.
    "lodsb\nsub rsi, [rsp]\nlea rax, [rsi + 1]\njmp 4f\n3: mov eax, 1\n4: cld\n"
    ".irp r, rsi, r15, r14, r13, r12, rbp, rbx\n pop \\r\n .cfi_adjust_cfa_offset -8\n"
    " .cfi_restore \\r\n.endr\nret\n.cfi_endproc\n.att_syntax\n");

static void check_registers(void) {
  unsigned char pattern[512], vectors[512];
  for (int i = 0; i < 512; i++) pattern[i] = i % 251 + 1;
  sigset_t mask;
  sigemptyset(&mask);
  sigaddset(&mask, SIGUSR2);
  sigprocmask(SIG_SETMASK, &mask, NULL);
  __builtin_ia32_ldmxcsr(0x7f80);
  ready();
  while (!done) {
    *(volatile int *)&errno = 4242;
    CHECK(hold_registers(pattern, vectors) == 0);
    CHECK(*(volatile int *)&errno == 4242 && __builtin_ia32_stmxcsr() == 0x7f80);
    CHECK(memcmp(pattern, vectors, 512) == 0);
    sigprocmask(SIG_SETMASK, NULL, &mask);
    CHECK(sigismember(&mask, SIGUSR2) && !sigismember(&mask, SIGUSR1));
  }
}

// Nothing but SIGTERM may end any of these.
static void block_in(const char *word) {
  int ends[2];
  char byte;
  sem_t semaphore;
  struct epoll_event event;
  struct timespec later = {time(NULL) + 1000};
  sigset_t none;
  CHECK(pipe(ends) == 0 && sem_init(&semaphore, 0, 0) == 0 && sigemptyset(&none) == 0);
  const int poller = epoll_create1(0);
  ready();
  if (IS("sleep")) nanosleep(&(struct timespec){1000}, NULL);
  else if (IS("read")) CHECK(read(ends[0], &byte, 1) < 0);
  else if (IS("poll")) poll(&(struct pollfd){ends[0], POLLIN}, 1, 1000000);
  else if (IS("epoll")) epoll_wait(poller, &event, 1, -1);
  else if (IS("futex")) sem_timedwait(&semaphore, &later);
  else if (IS("suspend")) sigsuspend(&none);
  else CHECK(!"a known behaviour");
  CHECK(done && errno == EINTR);
}

#define LOAD(offset) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)
#define IF(value, skip) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define INSTALL(...)                                                        \
  do {                                                                      \
    struct sock_filter steps[] = {LOAD(0), __VA_ARGS__, RETURN(SECCOMP_RET_ALLOW)}; \
    struct sock_fprog program = {sizeof steps / sizeof *steps, steps};      \
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);       \
  } while (0)

static void guard(const char *word) {
  if (IS("kill-memfd")) {
    INSTALL(IF(SYS_memfd_create, 1), RETURN(SECCOMP_RET_KILL_PROCESS));
  } else if (IS("deny-memfd")) {
    INSTALL(IF(SYS_memfd_create, 1), RETURN(SECCOMP_RET_ERRNO | EPERM));
  } else if (IS("trap-exec-mappings")) {
    INSTALL(IF(SYS_mmap, 3), LOAD(32), BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, 4, 0, 1),
            RETURN(SECCOMP_RET_TRAP));
  } else if (IS("docker")) {
    // The parts of Docker's default profile that bear on us: no clone3, and no new namespaces.
    INSTALL(IF(SYS_clone3, 1), RETURN(SECCOMP_RET_ERRNO | ENOSYS), IF(SYS_clone, 5), LOAD(16),
            BPF_STMT(BPF_ALU | BPF_AND | BPF_K, 0x7e020000), IF(0, 1), RETURN(SECCOMP_RET_ALLOW),
            RETURN(SECCOMP_RET_ERRNO | EPERM));
  } else if (IS("contained")) {
    CHECK(unshare(CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC) == 0);
    int status;
    if (fork()) _exit(wait(&status) < 0 || status != 0);
    CHECK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    CHECK(mount("proc", "/proc", "proc", 0, NULL) == 0);
    CHECK(mount("none", "/tmp", "tmpfs", MS_RDONLY, NULL) == 0);
    CHECK(setgroups(0, NULL) == 0 && setgid(65534) == 0 && setuid(65534) == 0);
    CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
  } else if (IS("no-proc")) {
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    CHECK(mount("none", "/proc", "tmpfs", 0, NULL) == 0);
  } else {
    CHECK(!"a known guard");
  }
}

int main(int count, char **words) {
  sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_term}, NULL);
  sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = on_counted}, NULL);
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  for (int i = 1; i < count - 1; i++) guard(words[i]);
  const char *word = words[count - 1];
  if (IS("malloc")) together(allocate, 0);
  else if (IS("malloc-threads")) together(allocate, 2);
  else if (IS("dlopen-threads")) together(load_libraries, 1);
  else if (IS("in-loader")) dl_iterate_phdr(linger, NULL);
  else if (IS("registers")) check_registers();
  else if (IS("spin")) {
    struct timespec now;
    for (ready(); !done; sched_yield()) clock_gettime(CLOCK_MONOTONIC, &now);
  } else if (IS("setuid")) {
    for (ready(); !done; usleep(200)) CHECK(setuid(0) == 0);
  } else if (IS("count-signals")) {
    for (ready(); !done;) usleep(1000);
    usleep(1000);
    printf("%d\n", signals);
  } else block_in(word);
  return 0;
}
