//! Bounds the memory that is allocated for other users' files, whose sizes those users control.
//!
//! One user may take half of what the others have left, so nobody can crowd everyone else out. A
//! binary whose symbols do not fit counts as unreadable, and not as having no symbols.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

/// A memory limit that users share. Clones refer to the same pool.
#[derive(Clone, Debug)]
pub struct Budget(Arc<Mutex<Pool>>);

#[derive(Debug)]
struct Pool {
    limit: usize,
    used: usize,
    /// Bytes in use, by uid.
    used_by: HashMap<u32, usize>,
    refusals: u64,
}

/// One user's share of a budget. The default has no limit.
#[derive(Clone, Default)]
pub struct Account(Option<(Budget, u32)>);

/// Memory that counts against an account until this is dropped.
#[derive(Default)]
pub struct Lease {
    account: Account,
    bytes: usize,
}

#[derive(Debug)]
pub struct OverBudget;

impl Budget {
    pub fn new(limit: usize) -> Self {
        let pool = Pool { limit, used: 0, used_by: HashMap::default(), refusals: 0 };
        Self(Arc::new(Mutex::new(pool)))
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn account(&self, user: u32) -> Account {
        Account(Some((self.clone(), user)))
    }

    /// Runs `work`, and fails if any memory was refused meanwhile. This is for work that would
    /// otherwise skip what it cannot read, and return an incomplete result.
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> Result<T, OverBudget> {
        let before = self.pool().refusals;
        let outcome = work();
        if self.pool().refusals == before { Ok(outcome) } else { Err(OverBudget) }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(usize::MAX)
    }
}

impl Account {
    /// How many more bytes the user may lease.
    pub fn room(&self) -> usize {
        let Some((budget, user)) = &self.0 else { return usize::MAX };
        let pool = budget.pool();
        let own = pool.used_by.get(user).copied().unwrap_or(0);
        (pool.limit.saturating_sub(pool.used - own) / 2).saturating_sub(own)
    }

    /// Fails unless there is room for `bytes`. Does not lease them.
    pub fn check(&self, bytes: usize) -> Result<(), OverBudget> {
        if bytes <= self.room() {
            return Ok(());
        }
        if let Some((budget, _)) = &self.0 {
            budget.pool().refusals += 1;
        }
        Err(OverBudget)
    }

    pub fn lease(&self, bytes: usize) -> Result<Lease, OverBudget> {
        self.check(bytes)?;
        let mut lease = Lease { account: self.clone(), bytes: 0 };
        lease.resize(bytes);
        Ok(lease)
    }

    pub fn empty_lease(&self) -> Lease {
        Lease { account: self.clone(), bytes: 0 }
    }
}

impl Lease {
    /// The largest size that the lease could have within its user's share.
    pub fn ceiling(&self) -> usize {
        self.bytes.saturating_add(self.account.room())
    }

    /// Does not check the limit, since it accounts for memory that is already allocated.
    pub fn resize(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        let Some((budget, user)) = &self.account.0 else { return };
        let mut pool = budget.pool();
        pool.used = pool.used - before + bytes;
        let own = pool.used_by.remove(user).unwrap_or(0) - before + bytes;
        if own > 0 {
            pool.used_by.insert(*user, own);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_who_take_all_they_can_leave_room_for_the_next_and_stay_within_the_limit() {
        let budget = Budget::new(1024);
        let take_all = |user| budget.account(user).lease(budget.account(user).room()).unwrap();
        let leases = [1, 1, 2, 3].map(take_all);
        assert_eq!(leases.each_ref().map(|lease| lease.bytes), [512, 0, 256, 128]);
        assert!(budget.watch(|| budget.account(4).lease(64).is_ok()).unwrap());
        assert!(budget.watch(|| budget.account(4).lease(65)).is_err());
        drop(leases);
        assert!(budget.account(1).room() == 512 && budget.pool().used_by.is_empty());
    }
}
