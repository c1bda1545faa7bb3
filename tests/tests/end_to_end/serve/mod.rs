//! `recorder serve`, on loopback.

mod clients;
mod collectors;
mod memory;
mod profiles;
mod scraping;
mod users;

const PROFILE: &str = "/debug/pprof/profile";
/// Flags that keep every fault in the wanted range, and no other.
const WANTED_FAULTS: &str =
    "-e page-faults -c 1 -m 16M --filter 'addr >= 0x200000000000, addr < 0x300000000000'";
