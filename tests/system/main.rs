//! Whole-system tests: real daemons, real rank processes and real sockets. See `docs/testing.md`.

mod allocations;
mod arithmetic;
mod bad_input;
mod bypass;
mod concurrency;
mod delta;
mod exchanges;
mod faults;
mod footprint;
mod forks;
mod garbage;
mod groups;
mod grpc;
mod harmless;
mod harness;
mod matrix;
mod messages;
mod namespaces;
mod operating;
mod redistribution;
mod reference;
mod rlimits;
mod shrink;
mod tenants;
mod tuning;
mod typed;
