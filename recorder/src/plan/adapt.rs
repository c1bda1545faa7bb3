//! Adapts an event to what the host supports, by dropping features that the user did not insist on.

use anyhow::{Result, ensure};

use super::capabilities::{Capabilities, Trial};
use super::events::Spec;
use super::options::PrivilegeLevel;
use super::{PlannedEvent, Reach};
use crate::format::attr::{Attr, Flags, SampleType};

impl Spec {
    /// Chooses the privilege levels that the event samples. `level` comes from `--all-user` or
    /// `--all-kernel`.
    pub fn choose_levels(
        &mut self,
        level: Option<PrivilegeLevel>,
        host: &dyn Capabilities,
    ) -> Result<()> {
        let flags = &mut self.attr.flags;
        if let Some(level) = level {
            let (wanted, other, flag) = match level {
                PrivilegeLevel::User => (Flags::EXCLUDE_USER, Flags::EXCLUDE_KERNEL, "--all-user"),
                PrivilegeLevel::Kernel => {
                    (Flags::EXCLUDE_KERNEL, Flags::EXCLUDE_USER, "--all-kernel")
                }
            };
            ensure!(
                !flags.contains(wanted),
                "{flag} leaves nothing of `{}`; drop the flag or the modifier",
                self.name
            );
            *flags |= other;
        } else if !self.levels_chosen && host.allows_only_user_space() {
            *flags |= Flags::EXCLUDE_KERNEL | Flags::EXCLUDE_HV;
            self.add_to_name("u");
            self.was_denied_kernel = true;
        }
        Ok(())
    }
}

impl PlannedEvent {
    /// Replaces or refuses the sample fields that this kernel does not support.
    pub(super) fn fit_fields(&mut self, host: &dyn Capabilities) -> Result<()> {
        let attr = &mut self.spec.attr;
        let lacks = |fields| attr.samples(fields) && !host.supports_fields(fields);
        ensure!(
            !lacks(SampleType::DATA_PAGE_SIZE | SampleType::CODE_PAGE_SIZE),
            "page sizes need Linux 5.11 or later, and in a filter 6.3; drop the flag or the term"
        );
        if lacks(SampleType::WEIGHT_STRUCT) {
            attr.sample_type = (attr.sample_type - SampleType::WEIGHT_STRUCT) | SampleType::WEIGHT;
        }
        // Some kernels refuse an unprivileged user kernel callchains, even for a user-only event.
        if attr.has(Flags::EXCLUDE_KERNEL) && attr.samples(SampleType::CALLCHAIN) {
            attr.flags |= Flags::EXCLUDE_CALLCHAIN_KERNEL;
        }
        Ok(())
    }

    /// Finds the highest precision that works, and excludes guests if the PMU can: for a sample in
    /// a guest, a filter would see the host's address and not the guest's. If no variant works, the
    /// real open reports the error later.
    pub(super) fn fit_to_pmu(&mut self, leader: Option<&Attr>, host: &dyn Capabilities) {
        let Spec { attr, best_precision, .. } = &mut self.spec;
        if !attr.is_hardware() {
            return;
        }
        let lowest = if *best_precision { 0 } else { attr.precision() };
        let guests: &[Flags] = if attr.flags.intersects(Flags::EXCLUDE_GUEST | Flags::EXCLUDE_HOST)
        {
            &[Flags::empty()]
        } else {
            &[Flags::EXCLUDE_GUEST, Flags::empty()]
        };
        let asked = *attr;
        let variant = |precision, guests: Flags| {
            let mut variant = Attr { flags: asked.flags | guests, ..asked };
            variant.set_precision(precision);
            variant
        };
        let mut variants = (lowest..=asked.precision())
            .rev()
            .flat_map(|precision| guests.iter().map(move |&guests| variant(precision, guests)));
        let cpu = self.cpus.iter().next();
        let is_on_whole_cpu = self.reach == Reach::WholeCpus;
        let works =
            |attr: &Attr| host.try_event(Trial { attr, cpu, is_on_whole_cpu, leader }).is_ok();
        *attr = variants.find(works).unwrap_or(variant(lowest, Flags::empty()));
    }
}
