// The sandbox's process: it holds the pod's namespaces, and reaps orphans when they share a process namespace.
#include <signal.h>
#include <unistd.h>

static void leave(int number) {
    (void)number;
    _exit(0);
}

int main(void) {
    signal(SIGTERM, leave);
    signal(SIGINT, leave);
    signal(SIGCHLD, SIG_IGN);
    for (;;) pause();
}
