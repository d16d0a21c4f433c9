//! Implements C's allocation functions on the library's heap. Each block has a header with a tag, by which
//! it can be told from a block of the job's allocator.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ptr;

/// A header has this alignment, so its block starts half way between two multiples of it. For any pointer
/// at such an address, the bytes before it are in the same page, and can be read whoever has allocated it.
const ALIGNMENT: usize = 2 * size_of::<Header>();

#[repr(C, align(16))]
struct Header {
    /// The block's address, mixed with a constant.
    tag: usize,
    bytes: usize,
}

const _: () = assert!(size_of::<Header>() == 16);

fn tag_of(block: *mut c_void) -> usize {
    block.addr() ^ 0x7065_7266_7461_7021_u64 as usize
}

fn header_of(block: *mut c_void) -> *mut Header {
    block.cast::<Header>().wrapping_sub(1)
}

fn layout_of(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes.checked_add(size_of::<Header>())?, ALIGNMENT).ok()
}

/// Returns whether `block` comes from this module.
///
/// # Safety
/// `block` must be null, or a live block of some allocator.
pub unsafe fn owns(block: *mut c_void) -> bool {
    // SAFETY: the header is in the same page as the block, by the first condition.
    block.addr() % ALIGNMENT == size_of::<Header>()
        && unsafe { (&raw const (*header_of(block)).tag).read_volatile() } == tag_of(block)
}

/// Allocates a block of zeros, or returns null.
pub fn malloc(bytes: usize) -> *mut c_void {
    let Some(layout) = layout_of(bytes) else { return ptr::null_mut() };
    // SAFETY: the layout is not empty, and has room and alignment for the header.
    unsafe {
        let header = std::alloc::alloc_zeroed(layout).cast::<Header>();
        if header.is_null() {
            return ptr::null_mut();
        }
        let block = header.add(1).cast();
        header.write(Header { tag: tag_of(block), bytes });
        block
    }
}

pub fn calloc(count: usize, bytes: usize) -> *mut c_void {
    count.checked_mul(bytes).map_or(ptr::null_mut(), malloc)
}

/// # Safety
/// `block` must be null, or a live block from this module.
pub unsafe fn realloc(block: *mut c_void, bytes: usize) -> *mut c_void {
    let moved = malloc(bytes);
    if !block.is_null() && !moved.is_null() {
        // SAFETY: both blocks come from this module, and hold at least as much as is copied.
        unsafe {
            moved.copy_from_nonoverlapping(block, bytes.min((*header_of(block)).bytes));
            free(block);
        }
    }
    moved
}

/// # Safety
/// `block` must be a live block from this module.
pub unsafe fn free(block: *mut c_void) {
    let header = header_of(block);
    // SAFETY: `malloc` has allocated the header with this layout.
    unsafe {
        // The job's allocator may get these pages later, and a stale tag could then match its block.
        (&raw mut (*header).tag).write_volatile(0);
        if let Some(layout) = layout_of((*header).bytes) {
            std::alloc::dealloc(header.cast(), layout);
        }
    }
}
