//! Gives the samples that carry a stack dump an ordinary call chain.

use zerocopy::little_endian::U64;

use crate::format::Header;
use crate::format::features::Feature;
use crate::format::note::Cut;
use crate::format::record::Mode;
use crate::format::sample::{Sample, marker};
use crate::machine::ThreadView;
use crate::symbols::Symbols;
use crate::symbols::unwind::{Dump, Unwinder};

const ABI_64_BIT: u64 = 2;

#[derive(Default)]
pub struct Stacks {
    unwinder: Unwinder,
}

impl Stacks {
    pub fn tidy(&mut self, symbols: &Symbols) {
        self.unwinder.tidy(symbols);
    }

    /// Fills `chain` with the sample's kernel frames and its unwound user frames. Returns why the
    /// stack stops short of its entry point, in which case it ends with a second user marker.
    pub fn unwind(
        &mut self,
        header: &Header,
        sample: &Sample,
        thread: &ThreadView,
        chain: &mut Vec<U64>,
    ) -> Option<Cut> {
        chain.clear();
        chain.extend(sample.callchain.iter().take_while(|entry| entry.get() != marker::USER));
        // Kernel threads have no user registers.
        let details = sample.details().filter(|details| details.user_regs.abi != 0)?;
        chain.push(marker::USER.into());
        let first = chain.len();
        let machine = header.features.text(Feature::ARCH).unwrap_or(std::env::consts::ARCH);
        let machine = if details.user_regs.abi == ABI_64_BIT { machine } else { "" };
        let is_full = details.user_stack.len() + 512 >= sample.attr.user_stack_bytes as usize;
        let dump = Dump {
            registers: details.user_regs.iter(),
            bytes: details.user_stack,
            is_full,
            time: sample.time,
        };
        let locate = |address| thread.locate(Mode::User, address);
        let offer_way = |address| {
            if let Some(mapping) = thread.mapping(Mode::User, address) {
                thread.offer_way_to(mapping);
            }
        };
        let cut = self
            .unwinder
            .unwind(machine, dump, &thread.machine.symbols, locate, offer_way, |address| {
                chain.push(address.into());
            })
            .err()?;
        chain.extend(
            (chain.len() == first && sample.mode() == Mode::User).then_some(U64::new(sample.ip)),
        );
        chain.push(marker::USER.into());
        Some(cut)
    }
}
