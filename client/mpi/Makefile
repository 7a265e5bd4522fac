# make -C client/mpi [MPICC=mpicc] [OUT=FILE]
#
# Builds the LD_PRELOAD library for the MPI that MPICC belongs to, as one file. `muster mpi` builds its own from
# the same sources and the same file of flags.

MPICC ?= mpicc

.DEFAULT_GOAL := all
include ../c/library.mk

OUT ?= $(RELEASE)/libmuster_mpi.so

# Not every wrapper records where its MPI lies, and a shell that inherits LD_PRELOAD must find it too.
MPI_RUNPATH = $(patsubst -L%,-Xlinker -rpath=%,$(filter -L%,$(shell $(MPICC) -show 2>/dev/null)))

# One command and no object files: it always runs, since MPICC may have changed.
.PHONY: all
all: $(MUSTER_BUILD)/libmuster.a
	$(MPICC) @flags -Wall -Wextra -Werror $(CPPFLAGS) $(CFLAGS) \
		-I../c/include $(wildcard src/*.c) "$<" $(SYSTEM_LIBS) -o "$(OUT)" $(MPI_RUNPATH) $(LDFLAGS)
