//! The few functions of CPython's stable C API that name a jitted function. None runs Python code.

use std::ffi::{CStr, c_char, c_int};
use std::mem::transmute_copy;
use std::sync::OnceLock;
use std::{ptr, slice};

use tracer_common::stacks::PythonLayout;

use crate::image;

/// A `PyObject *`.
pub type Object = usize;

/// `Py_TPFLAGS_TYPE_SUBCLASS`.
const IS_TYPE: usize = 1 << 31;

pub struct Python {
    pub call: unsafe extern "C-unwind" fn(Object, Object, Object) -> Object,
    pub flags: unsafe extern "C" fn(Object) -> usize,
    pub release_gil: unsafe extern "C" fn() -> Object,
    attribute: unsafe extern "C" fn(Object, *const c_char) -> Object,
    call_alone: unsafe extern "C" fn(Object, Object) -> Object,
    item: unsafe extern "C" fn(Object, *const c_char) -> Object,
    text: unsafe extern "C" fn(Object, *mut isize) -> *const u8,
    modules: unsafe extern "C" fn() -> Object,
    release: unsafe extern "C" fn(Object),
    error: unsafe extern "C" fn() -> Object,
    clear_error: unsafe extern "C" fn(),
    is_initialised: unsafe extern "C" fn() -> c_int,
}

static PYTHON: OnceLock<Option<Python>> = OnceLock::new();

/// A reference of ours, which exists only while the thread holds the GIL.
pub struct Owned<'a>(&'a Python, Object);

impl Python {
    pub fn find() -> Option<&'static Self> {
        /// # Safety
        /// `F` must be a pointer to a function with the symbol's signature.
        unsafe fn function<F>(name: &CStr) -> Option<F> {
            // SAFETY: the caller vouches for `F`.
            image::global(name).map(|it| unsafe { transmute_copy(&it) })
        }
        // SAFETY: these are CPython's signatures.
        let find = || unsafe {
            Some(Self {
                call: function(c"PyVectorcall_Call")?,
                flags: function(c"PyType_GetFlags")?,
                release_gil: function(c"PyEval_SaveThread")?,
                attribute: function(c"PyObject_GetAttrString")?,
                call_alone: function(c"PyObject_CallObject")?,
                item: function(c"PyMapping_GetItemString")?,
                text: function(c"PyUnicode_AsUTF8AndSize")?,
                modules: function(c"PyImport_GetModuleDict")?,
                release: function(c"Py_DecRef")?,
                error: function(c"PyErr_Occurred")?,
                clear_error: function(c"PyErr_Clear")?,
                is_initialised: function(c"Py_IsInitialized")?,
            })
        };
        PYTHON.get_or_init(find).as_ref()
    }

    pub fn found() -> Option<&'static Self> {
        PYTHON.get()?.as_ref()
    }

    /// # Safety
    /// Here and below, the caller must hold the GIL and the object, and have no error pending.
    pub unsafe fn attribute(&self, object: Object, name: &CStr) -> Option<Owned<'_>> {
        // SAFETY: the caller vouches for it.
        unsafe { self.own((self.attribute)(object, name.as_ptr())) }
    }

    /// An item of what `__getstate__` returns.
    pub unsafe fn state(&self, object: Object, key: &CStr) -> Option<Owned<'_>> {
        // SAFETY: the caller vouches for it.
        unsafe {
            let method = self.attribute(object, c"__getstate__")?;
            let state = self.own((self.call_alone)(method.1, 0))?;
            self.own((self.item)(state.1, key.as_ptr()))
        }
    }

    /// A type that a module has, if that has been imported. An error may be pending.
    pub unsafe fn type_in(&self, module: &CStr, name: &CStr) -> Option<Object> {
        // SAFETY: the caller holds the GIL, and Python has its modules until it is finalized.
        unsafe {
            ((self.is_initialised)() != 0 && (self.error)() == 0).then_some(())?;
            let module = self.own((self.item)((self.modules)(), module.as_ptr()))?;
            let (found, class) = (self.attribute(module.1, name)?, c"__class__");
            let is_type = (self.flags)(self.attribute(found.1, class)?.1) & IS_TYPE != 0;
            is_type.then_some(found.1)
        }
    }

    pub unsafe fn type_of(object: Object) -> Object {
        // SAFETY: the object's type has proved to have the usual head, and so has the object.
        unsafe { *ptr::with_exposed_provenance(object + PythonLayout::OBJECT_TYPE as usize) }
    }

    unsafe fn own(&self, object: Object) -> Option<Owned<'_>> {
        if object == 0 {
            // SAFETY: the error is that of our own call.
            unsafe { (self.clear_error)() };
        }
        (object != 0).then(|| Owned(self, object))
    }
}

impl Owned<'_> {
    /// Empty unless it is a string.
    pub fn text(&self) -> &[u8] {
        let mut length = 0;
        // SAFETY: the thread holds the GIL, and a string keeps its text.
        unsafe {
            let text = (self.0.text)(self.1, &mut length);
            if text.is_null() {
                (self.0.clear_error)();
                return b"";
            }
            slice::from_raw_parts(text, length as usize)
        }
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        // SAFETY: the thread holds the GIL, and the reference is ours.
        unsafe { (self.0.release)(self.1) }
    }
}
