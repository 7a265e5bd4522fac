/* The daemon's side is client/cli/src/mpi/daemon.rs. */
#include "daemons.h"

#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "interpose.h"
#include "memory.h"
#include "private.h"
#include "progress.h"

/* The shell command that starts a daemon. */
static const char COMMAND[] = "MUSTER_MPI_DAEMON";
enum { KEY_BYTES = 32 };

static bool has_own_daemons, has_several_hosts;
/* Leads from a host's first rank to its daemon. It closes however the rank ends. */
static int daemon_channel = -1;

bool answer_launcher(void) {
    const char *unused = getenv("MUSTER_MPI_UNUSED");
    if (unused) unlink(unused);
    return getenv(COMMAND);
}

static void make_key(char *text) {
    unsigned char key[KEY_BYTES];
    FILE *random = fopen("/dev/urandom", "re");
    if (!random) return;
    if (fread(key, sizeof key, 1, random))
        for (int index = 0; index < KEY_BYTES; index++) sprintf(text + 2 * index, "%02x", key[index]);
    fclose(random);
}

/* The shell leaves the daemon in the background, so that a program which waits for its children does not meet it. */
static void spawn_daemon(int channel) {
    size_t count = 0, kept = 0;
    while (environ[count]) count++;
    char **variables = allocate((count + 1) * sizeof *variables);
    for (size_t index = 0; index <= count; index++)
        if (index == count || strncmp(environ[index], "LD_PRELOAD=", strlen("LD_PRELOAD=")))
            variables[kept++] = environ[index];
    char *words[] = {"sh", "-c", "eval \"exec $0\" <&1 &", getenv(COMMAND), NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, channel, STDOUT_FILENO);
    pid_t shell;
    if (posix_spawn(&shell, "/bin/sh", &actions, NULL, words, variables) == 0)
        while (waitpid(shell, NULL, 0) < 0 && errno == EINTR) {}
    posix_spawn_file_actions_destroy(&actions);
    free(variables);
}

/* Gives the daemon's next byte, or zero once it has gone. */
static char read_byte(void) {
    char byte = 0;
    while (read(daemon_channel, &byte, 1) < 0 && errno == EINTR) {}
    return byte;
}

static void start_daemon(const char *key, char *socket, size_t capacity) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return;
    daemon_channel = ends[0];
    dprintf(daemon_channel, "%s\n", key);
    spawn_daemon(ends[1]);
    close(ends[1]);
    for (size_t length = 0; length + 1 < capacity; length++) {
        socket[length] = read_byte();
        if (socket[length] == '\n') socket[length] = 0;
        if (!socket[length]) break;
    }
}

bool daemons_start(char *socket, size_t capacity) {
    has_own_daemons = true;
    MPI_Comm host;
    int rank, size, host_rank, host_size;
    REAL(MPI_Comm_split_type)(private_world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    PMPI_Comm_rank(private_world, &rank);
    PMPI_Comm_size(private_world, &size);
    PMPI_Comm_rank(host, &host_rank);
    PMPI_Comm_size(host, &host_size);

    /* With no key a daemon opens no port. */
    char key[2 * KEY_BYTES + 1] = "";
    has_several_hosts = host_size < size;
    if (rank == 0 && has_several_hosts) make_key(key);
    broadcast_bytes(key, sizeof key, private_world);

    memset(socket, 0, capacity);
    if (host_rank == 0) start_daemon(key, socket, capacity);
    broadcast_bytes(socket, capacity, host);
    REAL(MPI_Comm_free)(&host);
    return socket[0];
}

/* Over UCX's TCP, MPICH before 4.2 hangs in MPI_Finalize if a rank disconnects from a peer that has finished
 * disconnecting, and the wait for a daemon makes some ranks late. A rank cannot finish before a peer that it has written
 * to has answered, so each writes to all, and then lets them leave MPI. That is too dear for a large job. */
static void prepare_to_disconnect(void) {
#if defined MPICH_NUMVERSION && MPICH_NUMVERSION < 40200000
    enum { MOST_RANKS = 256, TAG = 2, PAUSE_MICROSECONDS = 100000 };
    MPI_Request requests[2 * MOST_RANKS];
    int size;
    PMPI_Comm_size(private_world, &size);
    if (size > MOST_RANKS) return;
    for (int peer = 0; peer < size; peer++) {
        REAL(MPI_Irecv)(NULL, 0, MPI_BYTE, peer, TAG, private_world, &requests[2 * peer]);
        REAL(MPI_Isend)(NULL, 0, MPI_BYTE, peer, TAG, private_world, &requests[2 * peer + 1]);
    }
    for (int index = 0; index < 2 * size; index++) await_request(&requests[index]);
    usleep(PAUSE_MICROSECONDS);
#endif
}

void daemons_stop(void) {
    if (!has_own_daemons) return;
    /* A daemon may be passing data on for other hosts. If a rank has died, this fails, and the daemon waits instead. */
    MPI_Request request;
    if (REAL(MPI_Ibarrier)(private_world, &request) == MPI_SUCCESS) await_request(&request);
    if (has_several_hosts) prepare_to_disconnect();
    if (daemon_channel < 0) return;
    /* Slurm kills whatever outlives the ranks, and the socket would stay. */
    shutdown(daemon_channel, SHUT_WR);
    while (read_byte()) {}
    close(daemon_channel);
}
