// Debian's busybox has no nmeter, which the node suite calls only for the time of day in milliseconds.
#include <stdio.h>
#include <time.h>

int main(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  printf("%02ld:%02ld:%02ld.%03ld\n", now.tv_sec / 3600 % 24, now.tv_sec / 60 % 60, now.tv_sec % 60, now.tv_nsec / 1000000);
}
