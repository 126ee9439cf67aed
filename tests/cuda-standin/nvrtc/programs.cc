// NVRTC. It compiles a source to a shared object, and the "cubin" is that object's path.

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "../driver/machine.h"

namespace standin::nvrtc {

namespace fs = std::filesystem;

enum Result { Success = 0, InvalidOption = 5, CompilationFailed = 6 };

struct Program {
    std::string source, log = "", cubin = "";
};

// FNV-1a, with 128 bits so that no two sources share a name.
static std::string digest(const std::string& text) {
    using Wide = unsigned __int128;
    Wide hash = Wide(0x6c62272e07bb0142) << 64 | 0x62b821756295c58d;
    for (unsigned char byte : text) hash = (hash ^ byte) * (Wide(1) << 88 | 0x13b);
    char name[33];
    snprintf(name, sizeof name, "%016lx%016lx", uint64_t(hash >> 64), uint64_t(hash));
    return name;
}

static std::string read_file(const fs::path& path) {
    std::ifstream file(path);
    return {std::istreambuf_iterator<char>(file), {}};
}

// The folder that this library was loaded from, which is the checked one or the plain one.
static const fs::path& own_folder() {
    static const auto& folder = *[] {
        Dl_info self;
        dladdr(reinterpret_cast<void*>(digest), &self);
        return new fs::path(fs::absolute(self.dli_fname).parent_path());
    }();
    return folder;
}

// A source on disk. It stays locked, so other threads and processes wait and don't compile it too.
struct SavedSource {
    SavedSource(const fs::path& path, const std::string& text) {
        std::error_code unchecked;
        fs::create_directories(path.parent_path(), unchecked);
        file = open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
        // Writing it again marks it as lately used.
        if (file < 0 || flock(file, LOCK_EX) ||
            write(file, text.data(), text.size()) != ssize_t(text.size())) {
            fault("can't write %s: %s", path.c_str(), strerror(errno));
        }
    }
    // A child that another thread has just started may still share the descriptor.
    ~SavedSource() { flock(file, LOCK_UN), close(file); }

    int file;
};

// Runs the script that build.py wrote. Returns whether it succeeded.
static bool run_compiler(const std::string& stem, std::string& log) {
    std::string script = own_folder() / "compile", log_path = stem + ".log";
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 2, log_path.c_str(), O_WRONLY | O_CREAT | O_TRUNC,
                                     0666);
    const char* command[] = {"bash", script.c_str(), stem.c_str(), nullptr};
    pid_t child;
    int error =
        posix_spawnp(&child, "bash", &actions, nullptr, const_cast<char**>(command), environ);
    posix_spawn_file_actions_destroy(&actions);
    if (error) fault("can't run %s: %s", script.c_str(), strerror(error));
    int status = -1;
    TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
    log = read_file(log_path);
    unlink(log_path.c_str());
    return status == 0;
}

// Returns the shared object's path, or nothing if the source has an error.
static std::string shared_object(Program& program) {
    // The script names all else that the result depends on.
    static const auto& compiler = *new std::string(read_file(own_folder() / "compile"));
    std::string stem = own_folder() / "compiled" / digest(compiler + program.source);
    SavedSource saved(stem + ".cu", program.source);
    return fs::exists(stem + ".so") || run_compiler(stem, program.log) ? stem + ".so" : "";
}

// g++ is always given the equivalents of these, so the caller must ask for exactly them.
static std::set<std::string> emulated_options() {
    return {"--std=c++17", "--fmad=false", "--device-as-default-execution-space",
            "--gpu-architecture=sm_" + std::to_string(ARCHITECTURE)};
}

EXPORT Result nvrtcCompileProgram(Program* program, int count, const char** options) {
    if (std::set<std::string>(options, options + count) != emulated_options()) {
        program->log = "the stand-in emulates exactly these options:";
        for (auto& option : emulated_options()) program->log += " " + option;
        return InvalidOption;
    }
    std::string path;
    // An empty source only tests that the compiler is there.
    if (!program->source.empty()) {
        compilations++;
        if (const char* folder = getenv("STANDIN_KEEP_SOURCES"))
            SavedSource(fs::path(folder) / (digest(program->source) + ".cu"), program->source);
        if (executes() && (path = shared_object(*program)).empty()) return CompilationFailed;
    }
    program->cubin = CUBIN_MAGIC + path;
    return Success;
}

EXPORT Result nvrtcCreateProgram(Program** program, const char* source, const char*, int headers,
                                 const char**, const char**) {
    if (headers) fault("NVRTC's headers are not emulated");
    *program = new Program{source};
    return Success;
}

EXPORT Result nvrtcDestroyProgram(Program** program) {
    delete *program;
    *program = nullptr;
    return Success;
}

#define OUTPUT(name, field)                                                \
    EXPORT Result nvrtcGet##name##Size(Program* program, size_t* size) {   \
        return *size = program->field.size() + 1, Success;                 \
    }                                                                      \
    EXPORT Result nvrtcGet##name(Program* program, char* bytes) {          \
        return strcpy(bytes, program->field.c_str()), Success;             \
    }
OUTPUT(ProgramLog, log)
OUTPUT(CUBIN, cubin)

EXPORT Result nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 4, Success; }
EXPORT Result nvrtcGetNumSupportedArchs(int* count) { return *count = 1, Success; }
EXPORT Result nvrtcGetSupportedArchs(int* list) { return *list = ARCHITECTURE, Success; }

EXPORT const char* nvrtcGetErrorString(Result result) {
    return result == Success         ? "NVRTC_SUCCESS"
           : result == InvalidOption ? "NVRTC_ERROR_INVALID_OPTION"
                                     : "NVRTC_ERROR_COMPILATION";
}

}  // namespace standin::nvrtc
