/* Calls kernels in x86-64 assembly that have no unwind rules, or wrong ones, until it is killed.
 *
 * The true stack of the kernel K is always main, call_K, K. Each kernel fills its frame with a return address
 * into `decoy`, and points rbp at that. Each caller needs its own rbp back, because it has called alloca.
 */
#include <alloca.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define FUNCTION(name, body) ".globl " #name "\n" #name ":\n" body ".size " #name ", . - " #name "\n" \
                             ".type " #name ", @function\n"
#define PLANT "mov %rsp, %rbp; xor %ebx, %ebx; 1: mov %rsi, (%rsp, %rbx, 8); inc %ebx; cmp $16, %ebx; jne 1b\n"
#define SPIN "2: imul %rbx, %rbx; dec %rdi; jnz 2b\n"
#define ENTER "push %rbp; push %rbx; sub $136, %rsp\n" PLANT
#define LEAVE "add $136, %rsp; pop %rbx; pop %rbp\n"

__asm__(".text\n"
        FUNCTION(pushed, ENTER SPIN LEAVE "ret\n")
        FUNCTION(aligned_by_register, "push %rbp; push %rbx; push %r12; mov %rsp, %r12; sub $128, %rsp\n"
                                      "and $-256, %rsp\n" PLANT SPIN
                                      "mov %r12, %rsp; pop %r12; pop %rbx; pop %rbp; ret\n")
        FUNCTION(aligned_by_word, "push %rbp; push %rbx; mov %rsp, %rax; sub $136, %rsp; and $-256, %rsp\n"
                                  "mov %rax, 128(%rsp)\n" PLANT SPIN
                                  "mov 128(%rsp), %rsp; pop %rbx; pop %rbp; ret\n")
        FUNCTION(empty_rules, ".cfi_startproc\n" ENTER SPIN LEAVE "ret; .cfi_endproc\n")
        FUNCTION(wrong_rules, ".cfi_startproc; push %rbp; .cfi_adjust_cfa_offset 8; push %rbx; sub $136, %rsp\n"
                              PLANT "movq $1, 8(%rsp)\n" SPIN LEAVE "ret; .cfi_endproc\n")
        FUNCTION(calling, ENTER "call callee\n" LEAVE "ret\n")
        FUNCTION(switching, ENTER "lea 3f(%rip), %rax\n" SPIN "jmp *%rax; 3:\n" LEAVE "ret\n")
        FUNCTION(hopeless, ENTER "mov $1, %ebp\n" SPIN LEAVE "pop %rcx; jmp *%rcx; ud2\n"));

typedef void Kernel(long rounds, void *stale_address);
Kernel pushed, aligned_by_register, aligned_by_word, empty_rules, wrong_rules, calling, switching, hopeless;

static Kernel *generated;
static void *stale_address;
static volatile long rounds = 100000;

void callee(long count) {
    while (count--)
        __asm__ volatile("");
}

__attribute__((noinline)) void note_return_address(void) {
    stale_address = __builtin_return_address(0);
}

__attribute__((noinline)) void decoy(void) {
    note_return_address();
    __asm__ volatile("");
}

#define CALLER(name)                                                                                         \
    __attribute__((noinline)) void call_##name(void) {                                                       \
        Kernel *volatile kernel = name;                                                                      \
        volatile char *room = alloca(rounds % 64 + 1);                                                       \
        kernel(rounds, stale_address);                                                                       \
        *room = 0;                                                                                           \
    }

CALLER(pushed)
CALLER(aligned_by_register)
CALLER(aligned_by_word)
CALLER(empty_rules)
CALLER(wrong_rules)
CALLER(calling)
CALLER(switching)
CALLER(hopeless)
CALLER(generated)

int main(void) {
    decoy();
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    generated = (Kernel *)memcpy(page, (void *)aligned_by_word, 128);
    puts("ready");
    fflush(stdout);
    for (;;) {
        call_pushed();
        call_aligned_by_register();
        call_aligned_by_word();
        call_empty_rules();
        call_wrong_rules();
        call_calling();
        call_switching();
        call_hopeless();
        call_generated();
    }
}
