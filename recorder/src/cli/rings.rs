//! The flags that size the rings, for `record`, `flamegraph`, `top` and `serve`.

use super::values;
use crate::plan::options::RingPages;

#[derive(clap::Args)]
pub struct RingArgs {
    /// The size of each CPU's sample ring, in pages or with a unit [default: 512K, more for large
    /// samples, and in serve 1M]
    #[arg(short, long, value_name = "PAGES", value_parser = values::ring_pages)]
    mmap_pages: Option<usize>,
    /// The size of each CPU's ring for mmap, comm and fork records [default: 256K]
    #[arg(long, value_name = "PAGES", value_parser = values::ring_pages)]
    side_band_pages: Option<usize>,
}

impl RingArgs {
    pub fn pages(&self) -> RingPages {
        RingPages { samples: self.mmap_pages, side_band: self.side_band_pages }
    }
}
