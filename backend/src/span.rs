//! Byte ranges, which let many names or records share one buffer.

pub type Span = std::ops::Range<u32>;

#[inline]
pub fn slice<'a>(bytes: &'a [u8], span: &Span) -> &'a [u8] {
    &bytes[span.start as usize..span.end as usize]
}
