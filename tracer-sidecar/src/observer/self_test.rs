//! Tries a callback on our own thread, before any thread of the job meets one.

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::ptr;

use super::libtorch::{
    Callback, Context, FUNCTION, Function, SCOPE_OFFSET, Torch, USER_SCOPE, symbol, unknown,
};

const NAME: &CStr = c"systrace::self_test";
const SEQUENCE: i64 = 0x5157_7ace_0b5e_77e5;
/// Where the inputs lie, just after the sequence number, with the old and the new `std::string`.
const INPUTS_OFFSETS: [usize; 2] = [184, 208];

/// A `std::variant` that holds a `string_view`.
#[repr(C)]
struct Descriptor(usize, *const c_char, u64);

enum Before {
    Text(unsafe extern "C" fn(*mut u64, *const c_char, i64)),
    Descriptor(unsafe extern "C" fn(*mut u64, Descriptor, i64)),
}

thread_local! {
    static CALLS: Cell<[u32; 2]> = const { Cell::new([0; 2]) };
}

unsafe extern "C" fn on_start(context: *mut Context, _: Function) -> *mut Context {
    CALLS.set([CALLS.get()[0] + 1, CALLS.get()[1]]);
    // SAFETY: this is the place for the result.
    unsafe { context.write(ptr::null()) };
    context
}

unsafe extern "C" fn on_end(_: Function, _: Context) {
    CALLS.set([CALLS.get()[0], CALLS.get()[1] + 1]);
}

/// Returns where a `RecordFunction` holds its inputs.
pub fn run(torch: &Torch) -> Result<usize, String> {
    let library = &torch.library;
    // SAFETY: the mangled names spell out the arguments. The object gets many times the room that
    // it needs, and the callback is this thread's alone.
    unsafe {
        let add: unsafe extern "C" fn(Callback) -> u64 = symbol(
            library,
            c"_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE",
        )?;
        let construct: unsafe extern "C" fn(*mut u64, u8) =
            symbol(library, c"_ZN2at14RecordFunctionC1ENS_11RecordScopeE")?;
        let destroy: unsafe extern "C" fn(*mut u64) =
            symbol(library, c"_ZN2at14RecordFunctionD1Ev")?;
        let before = match symbol(library, c"_ZN2at14RecordFunction6beforeEPKcl") {
            Ok(before) => Before::Text(before),
            Err(_) => Before::Descriptor(symbol(
                library,
                c"_ZN2at14RecordFunction6beforeESt7variantIJSt17basic_string_viewIcSt11char_traitsIcEESt17reference_wrapperIKN3c1014FunctionSchemaEEEEl",
            )?),
        };
        let try_scope = |scope| {
            let mut object = [0_u64; 512];
            let function = object.as_mut_ptr();
            construct(function, scope);
            match before {
                Before::Text(before) => before(function, NAME.as_ptr(), SEQUENCE),
                Before::Descriptor(before) => {
                    before(
                        function,
                        Descriptor(NAME.count_bytes(), NAME.as_ptr(), 0),
                        SEQUENCE,
                    );
                }
            }
            let is_named = CStr::from_ptr((torch.name)(function.cast())) == NAME;
            let words = function.cast::<[u64; 64]>().read();
            destroy(function);
            (is_named, words, CALLS.take())
        };

        let mut callback = Callback::new(on_start, on_end);
        callback.scopes[usize::from(USER_SCOPE)] = true;
        callback.needs_inputs = true;
        // These take a lock of libtorch's, which a forked child would inherit.
        let ((is_named, words, calls), (.., other_calls)) = crate::process::without_forks(|| {
            let handle = add(callback);
            let trials = (try_scope(USER_SCOPE), try_scope(FUNCTION));
            (torch.remove)(handle);
            trials
        });

        if !is_named || calls != [1, 1] || other_calls != [0, 0] {
            return Err(unknown("its callbacks behave differently"));
        }
        let has_scope = words[SCOPE_OFFSET / 8].to_le_bytes()[..2] == [USER_SCOPE, 1];
        let has_inputs = |offset: &usize| words[offset / 8 - 1..][..3] == [SEQUENCE as u64, 0, 0];
        let offset = INPUTS_OFFSETS
            .into_iter()
            .find(has_inputs)
            .filter(|_| has_scope);
        offset.ok_or_else(|| unknown("its RecordFunction has another layout"))
    }
}
