//! `everyhop audit`, against secure stacks, planted faults and other scanners.

mod balancer;
mod endpoints;
mod findings;
mod hostile;
mod impostor;
mod scanner;
mod stack;
