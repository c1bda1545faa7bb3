//! How time is divided into the cells of the heat map.

/// The sizes that the heat map can have. Time runs down each column.
const ROWS: [u64; 4] = [50, 25, 10, 5];
const MAX_COLUMNS: u64 = 150;

pub struct Grid {
    pub start: u64,
    pub cell_ns: u64,
    pub cells: u64,
    pub rows: u64,
}

impl Grid {
    /// A grid that starts on a whole microsecond, and in which each column is a round length of time.
    /// A cell that is not longer than a clock's `tick_ns` would only show when the clock ticked.
    pub fn over((first, last): (u64, u64), tick_ns: u64) -> Self {
        let start = first - first % 1000;
        let length = last - start;
        let mut steps = (6..19).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let column_ns = steps.find(|step| length / step < MAX_COLUMNS).unwrap_or(u64::MAX);
        let rows = ROWS.into_iter().find(|rows| column_ns / rows / 2 >= tick_ns).unwrap_or(ROWS[3]);
        let cell_ns = column_ns / rows;
        Self { start, cell_ns, cells: length / cell_ns + 1, rows }
    }

    pub fn cell(&self, time: u64) -> u64 {
        (time.saturating_sub(self.start) / self.cell_ns).min(self.cells - 1)
    }

    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.cells.saturating_mul(self.cell_ns))
    }
}
