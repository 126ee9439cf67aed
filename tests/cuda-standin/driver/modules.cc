// Modules and launches. PTX is read only for its entry points; the code comes from kernels.so.
// A cubin names the shared object that the stand-in's NVRTC has compiled.

#include <dlfcn.h>

#include <string_view>

#include "arena.h"
#include "graphs.h"
#include "grid.h"

namespace standin {

struct Function {
    Device* device;
    std::vector<unsigned> parameter_sizes;
    unsigned max_threads = 1024, max_dynamic_shared = 48 << 10;
    Library* library = nullptr;
    const Kernel* kernel = nullptr;
};

struct Module {
    // Null for a cubin in the mode that only counts, where nothing is compiled.
    Library* library;
    std::map<std::string, Function> functions = {};
};

// The most that a launch can pass.
constexpr size_t MAX_ARGUMENT_BYTES = 4096;

static Library* loading;

void register_kernel(const Kernel& kernel) {
    dl_find_object object;
    _dl_find_object(const_cast<char*>(kernel.name), &object);
    loading->start = object.dlfo_map_start, loading->end = object.dlfo_map_end;
    loading->kernels[kernel.name] = kernel;
}

static Library* load_library(const std::string& path) {
    static auto& libraries = *new std::map<std::string, Library>;
    auto [entry, is_new] = libraries.try_emplace(path);
    loading = &entry->second;
    if (is_new && !dlopen(path.c_str(), RTLD_NOW)) fault("%s", dlerror());
    return loading;
}

static std::string path_of_embedded_kernels() {
    Dl_info self;
    dladdr(&loading, &self);
    std::string path = self.dli_fname;
    return path.replace(path.rfind('/'), std::string::npos, "/kernels.so");
}

static std::vector<unsigned> parameter_sizes(const Kernel& kernel) {
    std::vector<unsigned> sizes;
    for (unsigned i = 0; i < kernel.parameter_count; i++)
        sizes.push_back(kernel.parameters[i].size);
    return sizes;
}

// Such as `.param .u32 f_param_0` or `.param .align 8 .b8 f_param_1[24]`.
static unsigned parameter_size(const std::string& declaration) {
    unsigned bits = 0, count = 1;
    for (size_t dot = 0; !bits && (dot = declaration.find('.', dot + 1)) != std::string::npos;) {
        sscanf(&declaration[dot], ".%*1[busf]%u", &bits);
    }
    if (size_t bracket = declaration.find('['); bracket != std::string::npos)
        count = atoi(&declaration[bracket + 1]);
    return bits / 8 * count;
}

static void read_entry(const std::string& head, Device& device, Module& module) {
    size_t open = head.find('('), close = head.find(')');
    char name[256];
    sscanf(head.c_str(), ".entry %255[^( \n]", name);
    Function& function = module.functions[name] = {&device, {}};
    for (size_t at = open; (at = head.find(".param ", at + 1)) < close;) {
        function.parameter_sizes.push_back(
            parameter_size(head.substr(at, head.find_first_of(",)", at) - at)));
    }
    if (size_t at = head.find(".maxntid"); at != std::string::npos)
        function.max_threads = atoi(&head[at + 8]);
}

static Module* load_cubin(const std::string& path, Device& device) {
    if (path.empty()) return new Module{nullptr};
    Module* module = new Module{load_library(path)};
    for (auto& [name, kernel] : module->library->kernels)
        module->functions[name] = {&device, parameter_sizes(kernel), kernel.max_threads};
    return module;
}

// CUDA 12.n reads PTX up to version 8.n, and CUDA 13.n up to 9.n.
static bool driver_reads(int ptx_major, int ptx_minor) {
    return 1000 * (ptx_major + 4) + 10 * ptx_minor <= driver_version();
}

EXPORT Status cuModuleLoadData(Module** module, const char* image) {
    WITH_CONTEXT;
    require_no_capture("loading a module");
    std::string_view ptx = image;
    if (ptx.rfind(CUBIN_MAGIC, 0) == 0)
        return *module = load_cubin(image + strlen(CUBIN_MAGIC), device), Success;
    if (ptx.rfind("\177ELF", 0) == 0) return InvalidImage;
    size_t version = ptx.find(".version");
    int major, minor;
    if (version == ptx.npos || sscanf(image + version, ".version %d.%d", &major, &minor) != 2)
        return InvalidPtx;
    if (!driver_reads(major, minor)) return UnsupportedPtxVersion;
    *module = new Module{load_library(path_of_embedded_kernels())};
    for (size_t at = 0; (at = ptx.find(".entry ", at + 1)) != ptx.npos;) {
        read_entry(std::string(ptx.substr(at, ptx.find('{', at) - at)), device, **module);
    }
    return Success;
}

EXPORT Status cuModuleLoadDataEx(Module** module, const char* image, unsigned, void*, void*) {
    return cuModuleLoadData(module, image);
}

EXPORT Status cuModuleUnload(Module* module) {
    Call call;
    delete module;
    return Success;
}

EXPORT Status cuModuleGetFunction(Function** out, Module* module, const char* name) {
    WITH_CONTEXT;
    if (!module->library) {
        static const Kernel uncompiled = {"an uncompiled kernel", 1024, 0, nullptr, nullptr};
        *out = &(module->functions[name] = {&device, {}});
        (*out)->kernel = &uncompiled;
        return Success;
    }
    if (!module->functions.count(name)) return NotFound;
    if (!module->library->kernels.count(name))
        fault("the PTX has a kernel %s that the source lacks; the PTX is stale", name);
    Function& function = *(*out = &module->functions[name]);
    function.library = module->library;
    function.kernel = &module->library->kernels[name];
    if (parameter_sizes(*function.kernel) != function.parameter_sizes)
        fault("the parameters of %s differ between the PTX and the source; the PTX is stale", name);
    return Success;
}

EXPORT Status cuFuncSetAttribute(Function* function, int attribute, int value) {
    constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    Call call;
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES) return Success;
    if (size_t(value) > MAX_DYNAMIC_SHARED) return InvalidValue;
    function->max_dynamic_shared = value;
    return Success;
}

EXPORT Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads,
                                                          size_t) {
    if (threads <= 0) return InvalidValue;
    *blocks = std::min(32, 2048 / threads);
    return Success;
}

// The driver gets no count or sizes from its caller, so a wrong list shows only as a wrong pointer.
static void check_argument(const Kernel& kernel, unsigned position, const void* argument,
                           const Device& device) {
    if (!argument) fault("a launch of %s lacks argument %u", kernel.name, position);
    if (!kernel.parameters[position].is_pointer) return;
    const void* pointer;
    memcpy(&pointer, argument, sizeof pointer);
    const Allocation* allocation = holder(allocations, pointer, 0);
    if (pointer && !(allocation && allocation->device == &device) && !holder(pinned, pointer, 0)) {
        fault("argument %u of %s on device %d points to %s", position, kernel.name, device.ordinal,
              locate(pointer).c_str());
    }
}

Status prepare_kernel(Device& device, const KernelParams& params, Operation& operation) {
    auto [function, grid, block, shared_bytes, arguments, extra, unused_kernel, context] = params;
    if (!function || function->device != &device) return InvalidHandle;
    uint64_t threads = uint64_t(block.x) * block.y * block.z;
    bool fits = grid.x - 1 < unsigned(INT32_MAX) && grid.y - 1 < 65535 && grid.z - 1 < 65535 &&
                block.z <= 64 && threads - 1 < function->max_threads &&
                shared_bytes <= function->max_dynamic_shared;
    const Kernel& kernel = *function->kernel;
    if (!fits || extra || (!arguments && kernel.parameter_count)) return InvalidValue;

    // The arguments are copied now, as the caller may reuse their memory.
    struct alignas(16) Chunk {
        char bytes[16];
    };
    auto values = std::make_shared<std::vector<std::vector<Chunk>>>();
    size_t total = 0;
    for (unsigned position = 0; position < kernel.parameter_count; position++) {
        unsigned size = function->parameter_sizes[position];
        check_argument(kernel, position, arguments[position], device);
        memcpy(values->emplace_back((size + 15) / 16).data(), arguments[position], size);
        total += size;
    }
    if (total > MAX_ARGUMENT_BYTES) return InvalidValue;
    auto check = [&kernel, &device, values] {
        for (unsigned position = 0; position < values->size(); position++)
            check_argument(kernel, position, (*values)[position].data(), device);
    };
    Launch launch = {function->library, &kernel, &device, grid, block, shared_bytes, nullptr};
    auto run = [launch, values]() mutable {
        std::vector<void*> pointers;
        for (auto& value : *values) pointers.push_back(value.data());
        launch.arguments = pointers.data();
        if (executes()) run_grid(launch);
    };
    operation = {&device, kernel.name, check, run};
    return Success;
}

EXPORT Status cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned x, unsigned y, unsigned z, unsigned shared_bytes,
                             void* handle, void** arguments, void** extra) {
    WITH_STREAM(handle);
    uint3 grid = {grid_x, grid_y, grid_z}, block = {x, y, z};
    KernelParams params = {function, grid, block, shared_bytes, arguments, extra};
    Operation operation;
    if (Status status = prepare_kernel(device, params, operation)) return status;
    device.counters.launches++, device.count_kernel(operation.kernel);
    enqueue(stream, [run = std::move(operation.run)] { return run(), true; });
    return Success;
}

}  // namespace standin
