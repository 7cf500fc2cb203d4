/* Start a Cortex-M in QEMU. The C library does the rest through semihosting. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

extern void _start(void);

/* Each time that SysTick has counted down to zero. */
volatile uint32_t systick_wraps;

static void reset(void) {
#if defined(__ARM_FP) || defined(__ARM_FEATURE_MVE)
  *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* Turn the FPU and Helium on. */
  __asm volatile("dsb; isb");
#endif
  _start();
}

static void fault(void) {
  fputs("The core faulted.\n", stderr);
  _exit(1);
}

static void systick(void) { systick_wraps++; }

/* QEMU may put the stack in another RAM, and the C library's own heap would end there. */
void *_sbrk(intptr_t more) {
  extern char end[], heap_end[];
  static char *top = end;
  if (more > heap_end - top) return (void *)-1;
  return (top += more) - more;
}

static uint64_t first_stack[32];

__attribute__((section(".vectors"))) void (*const vectors[16])(void) = {
    (void (*)(void))(first_stack + 32), reset, fault, fault, fault, fault, fault, fault,
    [15] = systick,
};
