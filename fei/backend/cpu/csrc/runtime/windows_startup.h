/* All that a library of kernels needs from MinGW's runtime, so that it can be linked with Windows' own DLLs alone.
   Without that runtime, constructors do not run and there are no thread-local variables. */
#pragma once

int DllMainCRTStartup(void *module, unsigned reason, void *reserved) {
  (void)module, (void)reason, (void)reserved;
  return 1;
}

/* Windows grows a stack one page at a time, so a function with a large frame first calls this to touch its pages. */
#ifdef __x86_64__ /* rax has the frame's bytes, and every register is kept */
__asm__(".text\n___chkstk_ms: push %rax\npush %rcx\nmov %rsp, %rcx\n"
        "1: sub $4096, %rcx\ntest %al, (%rcx)\nsub $4096, %rax\nja 1b\n"
        "pop %rcx\npop %rax\nret");
#else /* x15 has a sixteenth of them, and x16 and x17 are free */
__asm__(".text\n.balign 4\n__chkstk: mov x16, sp\nmov x17, x15\n"
        "1: sub x16, x16, 4096\nldr xzr, [x16]\nsubs x17, x17, 256\nb.hi 1b\n"
        "ret");
#endif
