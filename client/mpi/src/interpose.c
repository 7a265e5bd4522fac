#include "interpose.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "handle.h"

/* Every MPI library defines this, and no profiler or binding does. */
static const char MPI_MARK[] = "PMPI_Get_library_version";

static struct link_map *object_at(const void *address) {
    Dl_info info;
    struct link_map *object = NULL;
    return address && dladdr1(address, &info, (void **)&object, RTLD_DL_LINKMAP) ? object : NULL;
}

static struct link_map *own_object(void) { return object_at(MPI_MARK); }

/* The symbol as the object of this name and its dependencies define it. The program's own name is empty. */
static void *symbol_in(const char *object, const char *name) {
    void *handle = dlopen(object[0] ? object : NULL, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return NULL;
    void *symbol = dlsym(handle, name);
    dlclose(handle);
    return symbol;
}

static bool defines(const struct link_map *object, const char *name) {
    return object_at(symbol_in(object->l_name, name)) == object;
}

void *find_real(const char *name) {
    void *function = dlsym(RTLD_NEXT, name);
    if (function) return function;
    fprintf(stderr, "muster-mpi: this MPI has no %s: build the preload with its mpicc\n", name);
    _exit(1);
}

static bool names_pmpi(const struct link_map *object) {
    uintptr_t strings = 0, size = 0;
    for (const ElfW(Dyn) *entry = object->l_ld; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
        if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
    }
    /* Not every loader relocates the dynamic section. */
    if (strings < object->l_addr) strings += object->l_addr;
    return memmem((const void *)strings, size, "PMPI_", strlen("PMPI_"));
}

void *find_later_profiler(const char *name) {
    char shifted[64];
    snprintf(shifted, sizeof shifted, "P%s", name);
    void *next = dlsym(RTLD_NEXT, name), *real = find_real(shifted);
    const struct link_map *object = next == real ? NULL : object_at(next);
    /* A wrapper that does not go on by PMPI_X would take our requests straight to MPI, which cannot complete them. */
    return object && object != object_at(real) && names_pmpi(object) ? next : NULL;
}

bool is_profiled(const char *name) {
    return object_at(dlsym(RTLD_DEFAULT, name)) != own_object() || find_later_profiler(name);
}

static enum caller classify_object(const struct link_map *object) {
    if (!object) return PROGRAM;
    if (defines(object, "pmpi_barrier_") || defines(object, "mpi_barrier_f08_")) return FORTRAN_BINDING;
    /* Open MPI may keep its components, such as that for MPI-IO, in files of their own. */
    return defines(object, MPI_MARK) || strstr(object->l_name, "/mca_") ? MPI_ITSELF : PROGRAM;
}

enum caller classify_caller(const void *address) {
    /* Each entry is an address, shifted to make room for its class. */
    enum { SLOT_BITS = 12, CLASS_BITS = 2, WAYS = 4 };
    static _Atomic uintptr_t known[(1 << SLOT_BITS) + WAYS];
    _Atomic uintptr_t *slot = &known[HANDLE_SLOT(address, SLOT_BITS)];
    for (int way = 1;; way++, slot++) {
        uintptr_t entry = atomic_load_explicit(slot, memory_order_relaxed);
        if (entry >> CLASS_BITS == (uintptr_t)address) return entry % (1 << CLASS_BITS);
        if (!entry || way == WAYS) break;
    }
    enum caller caller = classify_object(object_at(address));
    atomic_store_explicit(slot, (uintptr_t)address << CLASS_BITS | caller, memory_order_relaxed);
    return caller;
}

/* The loader's lock is held during this, so it only notes the names, one after another. */
static int note_name(struct dl_phdr_info *object, size_t size, void *names) {
    (void)size;
    fwrite(object->dlpi_name, 1, strlen(object->dlpi_name) + 1, names);
    return 0;
}

void refuse_other_mpi(void) {
    const void *ours = symbol_in(own_object()->l_name, MPI_MARK);
    char *names;
    size_t length;
    FILE *list = ours ? open_memstream(&names, &length) : NULL;
    if (!list) return;
    dl_iterate_phdr(note_name, list);
    fclose(list);
    for (const char *name = names; name < names + length; name += strlen(name) + 1) {
        const void *theirs = symbol_in(name, MPI_MARK);
        if (!theirs || theirs == ours) continue;
        fprintf(stderr,
                "muster-mpi: the preload %s was built for the MPI in %s, but this program uses the one in %s: "
                "build the preload with the program's mpicc, which `muster mpi` takes as --mpicc\n",
                own_object()->l_name, object_at(ours)->l_name, object_at(theirs)->l_name);
        _exit(1);
    }
    free(names);
}
