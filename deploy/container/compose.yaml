# Three nodes, each a daemon and an application that share only the socket's volume.
#
#   docker build -f deploy/container/Dockerfile -t muster .
#   docker compose -f deploy/container/compose.yaml up

x-confined: &confined
  image: ${MUSTER_IMAGE:-muster}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *confined
  command: [daemon, --key-file, /etc/muster/cluster.key]
  networks: [links]
  depends_on: {keygen: {condition: service_completed_successfully}}
  healthcheck: {test: [CMD, muster, probe, ready], interval: 2s, timeout: 10s, start_period: 60s}
  # 28 days. The daemon stops as soon as its last job has ended.
  stop_grace_period: 672h

# Put your own image and command here. All ranks of a job run as one user.
x-application: &application
  <<: *confined
  command: [bench, --ops, allreduce, --sizes, 256M, --rounds, "1"]
  user: "1000"
  network_mode: none

# It is the daemon that looks up the rendezvous.
x-job: &job
  MUSTER_JOB: example
  MUSTER_SIZE: "3"
  MUSTER_RENDEZVOUS: daemon0

services:
  keygen:
    <<: *confined
    entrypoint: [sh, -c, test -e /etc/muster/cluster.key || muster keygen /etc/muster/cluster.key]
    network_mode: none
    volumes: ["key:/etc/muster"]

  daemon0:
    <<: *daemon
    volumes: ["socket0:/run/muster", "key:/etc/muster:ro"]
  application0:
    <<: *application
    environment: {<<: *job, MUSTER_RANK: "0"}
    volumes: ["socket0:/run/muster:ro"]
    depends_on: &daemons
      daemon0: {condition: service_healthy}
      daemon1: {condition: service_healthy}
      daemon2: {condition: service_healthy}

  daemon1:
    <<: *daemon
    volumes: ["socket1:/run/muster", "key:/etc/muster:ro"]
  application1:
    <<: *application
    environment: {<<: *job, MUSTER_RANK: "1"}
    volumes: ["socket1:/run/muster:ro"]
    depends_on: *daemons

  daemon2:
    <<: *daemon
    volumes: ["socket2:/run/muster", "key:/etc/muster:ro"]
  application2:
    <<: *application
    environment: {<<: *job, MUSTER_RANK: "2"}
    volumes: ["socket2:/run/muster:ro"]
    depends_on: *daemons

networks:
  links: {internal: true}

volumes:
  key:
  socket0:
  socket1:
  socket2:
