//! `everyhop certs`, and the servers that use what it and other tools write.

mod first_run;
mod folder;
mod foreign;
mod init;
mod interrupted;
mod life_cycle;
mod redis_revocation;
mod stack;
