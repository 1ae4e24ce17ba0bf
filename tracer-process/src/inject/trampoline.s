// Data here, and code in the job: it is copied there, so it refers to nothing outside itself.
.pushsection .rodata.systrace_trampoline, "a"
.balign 8
.globl systrace_trampoline, systrace_trampoline_end
.hidden systrace_trampoline, systrace_trampoline_end

// The diverted thread arrives with rsp at a `Frame`.
systrace_trampoline:
    mov rbx, rsp
    cld
    // Signals wait until it is back, and the new thread inherits the mask.
    lea rsi, [rbx + {blocked}]
    lea rdx, [rbx + {old_mask}]
    call .Lset_mask

    sub rsp, [rbx + {xsave_bytes}]
    and rsp, -64
    // xrstor faults unless the unused part of the header is zero.
    lea rdi, [rsp + 512]
    xor eax, eax
    mov ecx, 64
    rep stosb
    or eax, -1
    or edx, -1
    xsave64 [rsp]
    call [rbx + {errno_location}]
    mov r12, rax
    mov ebp, [rax]

    lea rdi, [rbx + {thread}]
    xor esi, esi
    lea rdx, [rip + .Lguest]
    mov rcx, [rbx + {nonce}]
    call [rbx + {pthread_create}]
    test eax, eax
    jnz .Lrestore
    mov rdi, [rbx + {thread}]
    call [rbx + {pthread_detach}]

.Lrestore:
    mov [r12], ebp
    or eax, -1
    or edx, -1
    xrstor64 [rsp]
    lea rsi, [rbx + {old_mask}]
    xor edx, edx
    call .Lset_mask
    lea rsp, [rbx + {registers}]
    .irp register, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15
    pop \register
    .endr
    popfq
    ret {red_zone}

.Lset_mask:
    mov edi, {SIG_SETMASK}
    mov r10d, 8
    mov eax, {SYS_rt_sigprocmask}
    syscall
    ret

// The new thread, with the nonce as its argument. It makes two memfds, ebx to share and ebp for
// the library, and waits until the tracer has filled them and sealed the second.
.Lguest:
    push rbx
    push rbp
    push r12
    sub rsp, {orders_bytes}
    movabs rax, {name_start}
    mov [rsp], rax
    mov [rsp + 12], rdi
    mov dword ptr [rsp + 8], {shared_tag}
    call .Lmemfd
    mov ebx, eax
    mov dword ptr [rsp + 8], {library_tag}
    call .Lmemfd
    mov ebp, eax

    mov r12d, {naps}
.Lwait:
    mov edi, ebp
    mov esi, {F_GET_SEALS}
    mov eax, {SYS_fcntl}
    syscall
    test eax, eax
    js .Lgive_up
    test al, {F_SEAL_SHRINK}
    jnz .Lload
    push {nap_ns}
    push 0
    mov rdi, rsp
    xor esi, esi
    mov eax, {SYS_nanosleep}
    syscall
    pop rax
    pop rax
    dec r12d
    jnz .Lwait

.Lgive_up:
    mov edi, ebx
    call .Lclose
    mov edi, ebp
    call .Lclose
    add rsp, {orders_bytes}
    pop r12
    pop rbp
    pop rbx
    ret

.Lload:
    mov rsi, rsp
    mov edx, {orders_bytes}
    mov eax, {SYS_pread64}
    call .Lshared_io
    cmp rax, {orders_bytes}
    jne .Lgive_up
    // An earlier capture may have loaded it.
    lea rdi, [rsp + {soname}]
    mov esi, {RTLD_NOW} | {RTLD_NOLOAD}
    call [rsp + {dlopen}]
    test rax, rax
    jnz .Lloaded
    lea rdi, [rsp + {path}]
    mov esi, {RTLD_NOW}
    call [rsp + {dlopen}]
    test rax, rax
    jz .Lexplain
.Lloaded:
    mov rdi, rax
    lea rsi, [rsp + {entry}]
    call [rsp + {dlsym}]
    test rax, rax
    jz .Lexplain
    mov r12, rax
    mov edi, ebp
    call .Lclose
    mov edi, ebx
    // A jump, so that no thread comes back here after another build has replaced this code.
    mov rax, r12
    add rsp, {orders_bytes}
    pop r12
    pop rbp
    pop rbx
    jmp rax

// Writes dlerror's message over the orders.
.Lexplain:
    call [rsp + {dlerror}]
    test rax, rax
    jz .Lgive_up
    mov rsi, rax
    xor edx, edx
.Lmeasure:
    inc edx
    cmp edx, {message_bytes}
    je .Lmeasured
    cmp byte ptr [rsi + rdx - 1], 0
    jne .Lmeasure
.Lmeasured:
    mov eax, {SYS_pwrite64}
    call .Lshared_io
    jmp .Lgive_up

.Lshared_io:
    mov edi, ebx
    xor r10d, r10d
    syscall
    ret
.Lmemfd:
    lea rdi, [rsp + 8]
    mov esi, {MFD_CLOEXEC} | {MFD_ALLOW_SEALING}
    mov eax, {SYS_memfd_create}
    syscall
    ret
.Lclose:
    mov eax, {SYS_close}
    syscall
    ret

.balign 8, 0xcc
systrace_trampoline_end:
.popsection
