//! CUPTI's functions, taken from the job's own copy. Results and kinds cross as integers, since
//! newer releases have values that cudarc's enums lack.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::cupti::sys::{
    CUpti_ActivityAttribute, CUpti_ActivityKind as Kind, CUpti_ActivityThreadIdType,
    CUpti_CallbackDomain as Domain, CUptiResult,
};
use tracer_common::sidecar::FINALIZABLE_CUPTI;
use tracer_common::sidecar::calls::CALLS;

use super::library;

// Values of `CUPTI_API_VERSION`.
const CUDA_11_8: u32 = 18;
const CUDA_12_3: u32 = 21;
const CUDA_12_5: u32 = 23;
const CUDA_12_9: u32 = 27;
const CUDA_13_0_UPDATE_1: u32 = 130_001;
const CUDA_13_2: u32 = 130_200;

pub const CALL_KINDS: [Kind; 2] = [
    Kind::CUPTI_ACTIVITY_KIND_RUNTIME,
    Kind::CUPTI_ACTIVITY_KIND_DRIVER,
];
/// Well above the highest callback id of any release.
const CALL_IDS: u16 = 1200;

const END_OF_BUFFER: u32 = CUptiResult::CUPTI_ERROR_MAX_LIMIT_REACHED as u32;
const TAKEN: u32 = CUptiResult::CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED as u32;

pub type OnRequest = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type OnComplete = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
pub type OnCall = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
type ListKinds = unsafe extern "C" fn(Subscriber, *mut u32, *mut u32, *mut u32) -> u32;
type EnableCall = unsafe extern "C" fn(u32, u8) -> u32;

/// A `CUpti_SubscriberHandle`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Subscriber(pub usize);

#[derive(Clone, Copy)]
pub enum Flush {
    /// Only buffers whose records are all complete.
    Complete = 0,
    /// Everything, with zero for the end of work that is still running.
    Forced = 1,
}

/// The walk through a buffer met a record that CUPTI itself cannot size.
pub struct InvalidRecord;

pub struct Api {
    pub version: u32,
    pub is_cuda_11: bool,
    result_string: unsafe extern "C" fn(u32, *mut *const c_char) -> u32,
    subscribe: unsafe extern "C" fn(*mut Subscriber, OnCall, *mut c_void) -> u32,
    unsubscribe: unsafe extern "C" fn(Subscriber) -> u32,
    enable_domain: unsafe extern "C" fn(u32, Subscriber, u32) -> u32,
    enable_callback: unsafe extern "C" fn(u32, Subscriber, u32, u32) -> u32,
    node_id: unsafe extern "C" fn(*mut c_void, *mut u64) -> u32,
    finalize: unsafe extern "C" fn() -> u32,
    set_thread_id_type: unsafe extern "C" fn(u32) -> u32,
    set_attribute: unsafe extern "C" fn(u32, *mut usize, *mut c_void) -> u32,
    register: unsafe extern "C" fn(OnRequest, OnComplete) -> u32,
    enable: unsafe extern "C" fn(u32) -> u32,
    enable_and_dump: unsafe extern "C" fn(u32) -> u32,
    disable: unsafe extern "C" fn(u32) -> u32,
    flush_all: unsafe extern "C" fn(u32) -> u32,
    next_record: unsafe extern "C" fn(*mut u8, usize, *mut *const u32) -> u32,
    dropped: unsafe extern "C" fn(*mut c_void, u32, *mut usize) -> u32,
    /// For the runtime and for the driver, from CUDA 12.5.
    enable_call: Option<(EnableCall, EnableCall)>,
    list_kinds: Option<ListKinds>,
}

static API: OnceLock<Api> = OnceLock::new();

impl Api {
    /// Call it only once the driver is loaded: without one, some releases crash.
    pub fn load() -> Result<&'static Self, String> {
        if let Some(api) = Self::loaded() {
            return Ok(api);
        }
        let api = Self::resolve(&library::find_cupti()?)?;
        Ok(API.get_or_init(|| api))
    }

    pub fn loaded() -> Option<&'static Self> {
        API.get()
    }

    fn resolve(cupti: &library::Library) -> Result<Self, String> {
        let too_old = || {
            let path = cupti.path.display();
            format!("{path} is too old; device activity needs CUDA 11.8 or later")
        };
        // SAFETY: each signature is the one in CUPTI's headers.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut u32) -> u32 =
                cupti.function(c"cuptiGetVersion").ok_or_else(too_old)?;
            let mut version = 0;
            let result = get_version(&mut version);
            if result != 0 {
                let path = cupti.path.display();
                return Err(format!(
                    "{path} does not work with this driver (error {result}); update the driver"
                ));
            }
            let functions = || {
                Some(Self {
                    version,
                    is_cuda_11: library::major_version(&cupti.path) == Some(11),
                    result_string: cupti.function(c"cuptiGetResultString")?,
                    subscribe: cupti.function(c"cuptiSubscribe")?,
                    unsubscribe: cupti.function(c"cuptiUnsubscribe")?,
                    enable_domain: cupti.function(c"cuptiEnableDomain")?,
                    enable_callback: cupti.function(c"cuptiEnableCallback")?,
                    node_id: cupti.function(c"cuptiGetGraphNodeId")?,
                    finalize: cupti.function(c"cuptiFinalize")?,
                    set_thread_id_type: cupti.function(c"cuptiSetThreadIdType")?,
                    set_attribute: cupti.function(c"cuptiActivitySetAttribute")?,
                    register: cupti.function(c"cuptiActivityRegisterCallbacks")?,
                    enable: cupti.function(c"cuptiActivityEnable")?,
                    enable_and_dump: cupti.function(c"cuptiActivityEnableAndDump")?,
                    disable: cupti.function(c"cuptiActivityDisable")?,
                    flush_all: cupti.function(c"cuptiActivityFlushAll")?,
                    next_record: cupti.function(c"cuptiActivityGetNextRecord")?,
                    dropped: cupti.function(c"cuptiActivityGetNumDroppedRecords")?,
                    enable_call: cupti
                        .function(c"cuptiActivityEnableRuntimeApi")
                        .zip(cupti.function(c"cuptiActivityEnableDriverApi"))
                        .filter(|_| version >= CUDA_12_5),
                    list_kinds: (cupti.function(c"cuptiActivityGetEnabledKinds"))
                        .filter(|_| version >= CUDA_13_2),
                })
            };
            functions()
                .filter(|_| version >= CUDA_11_8)
                .ok_or_else(too_old)
        }
    }

    pub fn can_finalize(&self) -> bool {
        self.version >= FINALIZABLE_CUPTI
    }

    /// Earlier releases can crash when they get no buffer.
    pub fn can_decline_buffers(&self) -> bool {
        self.version >= CUDA_12_9
    }

    /// Earlier releases can deadlock.
    pub fn can_disable_kernels(&self) -> bool {
        self.version >= CUDA_13_0_UPDATE_1
    }

    fn check(&self, action: &str, result: u32) -> Result<(), String> {
        if result == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: CUPTI stores a pointer to a static C string, or nothing.
        let name = unsafe {
            (self.result_string)(result, &mut text);
            if text.is_null() {
                c"unknown error"
            } else {
                CStr::from_ptr(text)
            }
        };
        Err(format!(
            "CUPTI could not {action}: {} ({result}); check that torch.profiler sees kernels on \
             this machine, and that the driver is as new as the job's CUDA",
            name.to_string_lossy()
        ))
    }

    pub fn subscribe(&self, on_call: OnCall) -> Result<Subscriber, String> {
        let mut subscriber = Subscriber(0);
        // SAFETY: the callback lives for good, and CUPTI writes only the handle.
        match unsafe { (self.subscribe)(&mut subscriber, on_call, ptr::null_mut()) } {
            TAKEN => Err(
                "another profiler holds CUPTI in this job (Nsight, cuda-gdb, or \
                          torch.profiler, which keeps it after it has finished); run the job \
                          without it, or with TEARDOWN_CUPTI=1 for torch.profiler"
                    .into(),
            ),
            result => self.check("start", result).map(|()| subscriber),
        }
    }

    pub fn unsubscribe(&self, subscriber: Subscriber) {
        // SAFETY: the handle came from `subscribe`, and its one owner gives it up.
        unsafe { (self.unsubscribe)(subscriber) };
    }

    /// Switches the subscriber's callback on or off for every runtime and driver call.
    pub fn watch_calls(&self, subscriber: Subscriber, on: bool) -> bool {
        let domains = [
            Domain::CUPTI_CB_DOMAIN_RUNTIME_API,
            Domain::CUPTI_CB_DOMAIN_DRIVER_API,
        ];
        // SAFETY: the handle came from `subscribe`.
        let switch = |domain| unsafe { (self.enable_domain)(on.into(), subscriber, domain as u32) };
        domains.map(switch) == [0, 0]
    }

    /// Switches the subscriber's callback on or off for one event.
    pub fn watch(&self, subscriber: Subscriber, domain: Domain, id: u32, on: bool) -> bool {
        // SAFETY: the handle came from `subscribe`. CUPTI refuses an id that it does not know.
        unsafe { (self.enable_callback)(on.into(), subscriber, domain as u32, id) == 0 }
    }

    /// # Safety
    /// `node` must be null, or a `CUgraphNode` that CUPTI has given to the running callback.
    pub unsafe fn node_id(&self, node: *mut c_void) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the caller vouches for the node, and CUPTI writes only the id.
        let is_known = !node.is_null() && unsafe { (self.node_id)(node, &mut id) } == 0;
        (is_known && id != 0).then_some(id)
    }

    /// # Safety
    /// Only from the exit callback of a CUDA call, after a forced flush.
    pub unsafe fn finalize(&self) {
        // SAFETY: the caller is where CUPTI allows it.
        unsafe { (self.finalize)() };
    }

    pub fn use_system_thread_ids(&self) -> Result<(), String> {
        let system = CUpti_ActivityThreadIdType::CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
        // SAFETY: takes no pointer.
        self.check("report thread ids", unsafe {
            (self.set_thread_id_type)(system as u32)
        })
    }

    /// Has all threads write to one buffer, as they did before CUDA 13. A thread's own is held
    /// after the thread has ended, so a thread for each request would use up any stock.
    pub fn share_buffers(&self) {
        let per_thread = CUpti_ActivityAttribute::CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER;
        let (mut size, mut value) = (1, 0_u8);
        if self.version >= CUDA_12_3 {
            // SAFETY: the attribute is one byte. If it is refused, what is then dropped is counted.
            unsafe { (self.set_attribute)(per_thread as u32, &mut size, (&raw mut value).cast()) };
        }
    }

    /// Whether any client has kernel records on. Only CUDA 13.2 and later can tell.
    pub fn is_recording_kernels(&self) -> bool {
        let mut kinds = [0; 256];
        let (mut room, mut count) = (kinds.len() as u32, 0);
        if let Some(list) = self.list_kinds {
            // SAFETY: the room is there, whether CUPTI takes it for bytes or for kinds.
            unsafe { list(Subscriber(0), kinds.as_mut_ptr(), &mut room, &mut count) };
        }
        kinds.contains(&(Kind::CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL as u32))
    }

    pub fn register(&self, request: OnRequest, complete: OnComplete) -> Result<(), String> {
        // SAFETY: the callbacks live for good.
        self.check("take buffers", unsafe {
            (self.register)(request, complete)
        })
    }

    pub fn enable(&self, kind: Kind) -> Result<(), String> {
        // SAFETY: takes no pointer.
        let result = unsafe { (self.enable)(kind as u32) };
        self.check(&format!("record activity of kind {}", kind as u32), result)
    }

    pub fn disable(&self, kind: Kind) {
        // SAFETY: takes no pointer.
        unsafe { (self.disable)(kind as u32) };
    }

    /// Switches API records on: for [`CALLS`] alone where CUPTI can, or else for all calls.
    pub fn record_calls(&self) -> Result<(), String> {
        // Once CUDA is initialised, enabling single calls succeeds and records nothing. So all are
        // enabled, and then the others disabled.
        CALL_KINDS
            .into_iter()
            .try_for_each(|kind| self.enable(kind))?;
        let Some((runtime, driver)) = self.enable_call else {
            return Ok(());
        };
        for (is_driver, switch) in [(false, runtime), (true, driver)] {
            let calls = CALLS.iter().filter(|call| call.is_driver == is_driver);
            let wanted: Vec<u16> = calls.flat_map(|call| call.ids).copied().collect();
            for id in (1..CALL_IDS).filter(|id| !wanted.contains(id)) {
                // SAFETY: takes no pointer. The header does not promise it, but the code of 12.5,
                // 12.6, 12.8, 12.9 and 13.0 refuses an id beyond its table.
                unsafe { switch(id.into(), 0) };
            }
        }
        Ok(())
    }

    /// Makes CUPTI write a record for each device, now and when the driver initialises.
    pub fn dump_devices(&self) -> bool {
        let kind = Kind::CUPTI_ACTIVITY_KIND_DEVICE;
        // In case it dumps only for a kind that is off.
        self.disable(kind);
        // SAFETY: takes no pointer.
        unsafe { (self.enable_and_dump)(kind as u32) == 0 }
    }

    pub fn flush(&self, flush: Flush) {
        // SAFETY: takes no pointer.
        unsafe { (self.flush_all)(flush as u32) };
    }

    /// How many records CUPTI has dropped since it was last asked.
    pub fn take_dropped(&self) -> u64 {
        let mut count = 0;
        // SAFETY: CUPTI writes only the count.
        unsafe { (self.dropped)(ptr::null_mut(), 0, &mut count) };
        count as u64
    }

    /// Calls `visit` with the address of each record, whose first field is its kind.
    ///
    /// # Safety
    /// `buffer` must hold `size` bytes of records that CUPTI has just handed over.
    pub unsafe fn walk(
        &self,
        buffer: *mut u8,
        size: usize,
        mut visit: impl FnMut(*const u32),
    ) -> Result<(), InvalidRecord> {
        let mut record = ptr::null();
        loop {
            // SAFETY: the caller vouches for the buffer, and `record` is null or its last result.
            match unsafe { (self.next_record)(buffer, size, &mut record) } {
                0 => visit(record),
                END_OF_BUFFER => return Ok(()),
                _ => return Err(InvalidRecord),
            }
        }
    }
}
