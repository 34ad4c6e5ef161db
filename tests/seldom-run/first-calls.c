// Preloaded into the kubelet, this notes the first call of each function, by a breakpoint that removes itself. x86-64 only.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define BREAKPOINT 0xcc

static unsigned char *program, first_bytes[64 << 20];
static int called;

static void note_call(int signal, siginfo_t *details, void *context) {
  unsigned long offset = --((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] - (unsigned long)program;
  program[offset] = first_bytes[offset];
  dprintf(called, "%016lx\n", offset);
}

__attribute__((constructor)) static void set_breakpoints(void) {
  if (strcmp(program_invocation_short_name, "kubelet")) return;
  program = (unsigned char *)_r_debug.r_map->l_addr;
  called = open("/var/called", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = note_call, .sa_flags = SA_SIGINFO}, NULL);
  FILE *functions = fopen("/var/functions", "re");
  for (unsigned long offset; fscanf(functions, "%lx", &offset) == 1;) {
    mprotect(program + (offset & ~4095UL), 4096, PROT_READ | PROT_WRITE | PROT_EXEC);
    first_bytes[offset] = program[offset];
    program[offset] = BREAKPOINT;
  }
}
