//! Lets threads write side by side into the same rows.

use std::marker::PhantomData;
use std::ops::Range;

/// Some columns of every row of a `[height][width]` array.
pub(super) struct Columns<'a> {
    start: *mut f32,
    height: usize,
    width: usize,
    pub(super) range: Range<usize>,
    array: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is an exclusive borrow of floats.
unsafe impl Send for Columns<'_> {}

impl<'a> Columns<'a> {
    /// Cuts an array into strips of as many columns as `strips` says. The last may be narrower.
    pub(super) fn split(array: &'a mut [f32], width: usize, strips: impl Iterator<Item = usize>) -> Vec<Self> {
        let (start, height) = (array.as_mut_ptr(), array.len() / width);
        let next = |end: &mut usize, strip: usize| {
            let range = *end..width.min(*end + strip);
            *end = range.end;
            (!range.is_empty()).then_some(Self { start, height, width, range, array: PhantomData })
        };
        strips.scan(0, next).collect()
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.height);
        // SAFETY: this lies within the borrowed array, and no other strip has these columns.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.width + self.range.start), self.range.len()) }
    }
}
