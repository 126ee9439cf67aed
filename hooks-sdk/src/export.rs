//! Connects a [`Hook`] to the exports of the WIT world.

use std::any::Any;
use std::cell::RefCell;
use std::hint::black_box;
use std::marker::PhantomData;

use crate::bindings::exports::gradhook::hook::policy;
use crate::host::types::Setting;
use crate::options::Options;
use crate::{Bucket, Hook, Value};

/// Registers a [`Hook`] and declares its options.
///
/// Each field's doc comment is its help text. A field has any [`OptionType`](crate::OptionType).
/// A range may follow its default, as in `= 8 => 1..=256`, and other numbers are then refused.
/// The hook's name, version and summary are those in its `Cargo.toml`. It states the `authors`,
/// `license` and `repository` there too. The
/// [crate's front page](crate) has an example.
#[macro_export]
macro_rules! hook {
    (
        $hook:ty,
        $visibility:vis struct $options:ident {
            $(
                $(#[doc = $help:literal])+
                $name:ident : $type:ty = $default:expr $(=> $range:expr)?
            ),* $(,)?
        }
    ) => {
        /// The hook's options.
        #[derive(Clone, Debug)]
        #[allow(non_snake_case)]
        $visibility struct $options {
            $( $(#[doc = $help])+ pub $name: $type, )*
        }

        impl ::core::default::Default for $options {
            fn default() -> Self {
                Self { $( $name: $default, )* }
            }
        }

        const _: () = {
            use $crate::__private::{self as sdk, bindings};

            impl sdk::Options for $options {
                fn specs() -> Vec<bindings::exports::gradhook::hook::policy::OptionSpec> {
                    vec![$( sdk::spec::<$type>(stringify!($name), $default, concat!($($help),+)) ),*]
                }

                fn parse(
                    _given: &[bindings::gradhook::hook::types::Setting],
                ) -> ::core::result::Result<Self, $crate::OptionError> {
                    let all = Self { $( $name: sdk::take(_given, stringify!($name), $default)?, )* };
                    $($( sdk::check_range(stringify!($name), all.$name.clone(), $range)?; )?)*
                    Ok(all)
                }
            }

            #[allow(dead_code)]
            struct Registered;

            impl sdk::Registration for Registered {
                type Hook = $hook;
                const NAME: &'static str = env!("CARGO_PKG_NAME");
                const VERSION: &'static str = env!("CARGO_PKG_VERSION");
                const SUMMARY: &'static str = env!("CARGO_PKG_DESCRIPTION");
                const AUTHORS: &'static str = env!("CARGO_PKG_AUTHORS");
                const LICENSE: &'static str = env!("CARGO_PKG_LICENSE");
                const SOURCE: &'static str = env!("CARGO_PKG_REPOSITORY");
            }

            // Native builds, which run a hook's unit tests, cannot link the exports.
            #[allow(dead_code)]
            fn keep_in_use(_: $hook) {}
            #[cfg(target_family = "wasm")]
            type Export = sdk::Exported<Registered>;
            #[cfg(target_family = "wasm")]
            bindings::export_policy!(Export with_types_in bindings);
        };
    };
}

#[allow(missing_docs)]
pub trait Registration {
    type Hook: Hook;
    const NAME: &'static str;
    const VERSION: &'static str;
    const SUMMARY: &'static str;
    /// With colons between them, as Cargo gives them.
    const AUTHORS: &'static str;
    const LICENSE: &'static str;
    const SOURCE: &'static str;
}

#[allow(missing_docs)]
pub struct Exported<R>(PhantomData<R>);

thread_local! {
    static INSTANCE: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

// The hook's methods are called through opaque pointers. Inlined here, they would lose their
// frames, and the host could not name them in an error.
impl<R: Registration> policy::Guest for Exported<R> {
    fn describe() -> policy::Description {
        report_panics();
        policy::Description {
            name: R::NAME.into(),
            version: R::VERSION.into(),
            summary: R::SUMMARY.into(),
            options: <R::Hook as Hook>::Options::specs(),
            trial_options: settings(R::Hook::trial_options()),
        }
    }

    fn configure(options: Vec<Setting>) -> Result<Vec<Setting>, policy::OptionError> {
        report_panics();
        let hook = Options::parse(&options)
            .and_then(R::Hook::new)
            .map_err(|error| policy::OptionError { name: error.name, message: error.message })?;
        let mut claims = hook.claims().0;
        let authors = R::AUTHORS.split("://").map(|part| part.replace(':', ", "));
        let authors = Vec::from_iter(authors).join("://");
        let stated = [("author", &*authors), ("license", R::LICENSE), ("source", R::SOURCE)];
        claims.extend(stated.map(|(name, text)| (name, Value::Text(text.into()))));
        INSTANCE.set(Some(Box::new(hook)));
        Ok(settings(claims))
    }

    fn begin_step() {
        with_hook(black_box(R::Hook::begin_step as fn(&mut R::Hook)));
    }

    fn reduce(bucket: Vec<policy::Gradient>) {
        let reduce = black_box(R::Hook::reduce as fn(&mut R::Hook, &Bucket));
        with_hook(|hook| reduce(hook, &Bucket::new(&bucket)));
    }
}

fn with_hook<H: Hook>(call: impl FnOnce(&mut H)) {
    INSTANCE.with_borrow_mut(|instance| {
        match instance.as_mut().and_then(|hook| hook.downcast_mut()) {
            Some(hook) => call(hook),
            None => crate::fail("the hook was called before it was configured"),
        }
    });
}

/// Without this, the host would see a panic only as `unreachable`.
fn report_panics() {
    std::panic::set_hook(Box::new(|panic| crate::fail(&panic.to_string().replace(":\n", ": "))));
}

fn settings(pairs: Vec<(&'static str, Value)>) -> Vec<Setting> {
    let setting =
        |(name, value): (&str, Value)| Setting { name: name.into(), value: value.into_wit() };
    pairs.into_iter().map(setting).collect()
}
