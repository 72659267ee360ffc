// The calls of NVRTC that brood makes. g++ compiles the program to a shared library with a launcher for each kernel.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>
#include <string>

namespace {

constexpr int COMPILATION_FAILED = 6;

struct Program {
    std::filesystem::path folder;
    std::string text;  // of all its files

    std::string read(const char* name) const {
        std::ostringstream contents;
        contents << std::ifstream(folder / name).rdbuf();
        return contents.str();
    }
};

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
    *major = 13;
    return *minor = 0;
}

int nvrtcGetNumSupportedArchs(int* count) { return !(*count = 1); }
int nvrtcGetSupportedArchs(int* capabilities) { return !(*capabilities = 90); }

int nvrtcCreateProgram(Program** program, const char* source, const char*, int count, const char** headers,
                       const char** names) {
    std::string pattern = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
    const std::filesystem::path folder = mkdtemp(pattern.data());
    std::string text = source;
    for (int i = 0; i < count; ++i) {
        text += headers[i];
        const bool is_replaced = std::filesystem::exists(std::filesystem::path(EMULATOR) / names[i]);
        if (!is_replaced) std::ofstream(folder / names[i]) << headers[i];
    }
    std::ofstream file(folder / "program.cpp");
    file << "#include \"threads.h\"\n" << source;
    const std::regex kernel(R"(KERNEL\([^)]*\)\s+(\w+)\()");
    for (std::cregex_iterator match(source, source + strlen(source), kernel), end; match != end; ++match) {
        file << "LAUNCHER(" << (*match)[1] << ")\n";
    }
    *program = new Program{folder, text};
    return 0;
}

// Tests compile the same programs again and again, so what g++ has made is kept in BUILD.
int nvrtcCompileProgram(Program* program, int count, const char** options) {
    std::string flags = FLAGS " -shared -I. -I'" BUILD "' -I'" EMULATOR "'";
    for (int i = 0; i < count; ++i) {
        if (strncmp(options[i], "-D", 2) == 0) flags += std::string(" ") + options[i];
    }
    const std::string kept = "'" BUILD "'/" + std::to_string(std::hash<std::string>()(flags + program->text));
    const std::string compile =
        "g++ " + flags + " program.cpp -o cubin && cp cubin " + kept + ".$$ && mv " + kept + ".$$ " + kept;
    const std::string command =
        "cd '" + program->folder.string() + "' && { cp " + kept + " cubin 2>/dev/null || { " + compile + "; } 2>log; }";
    return system(command.c_str()) == 0 ? 0 : COMPILATION_FAILED;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) { return !(*size = program->read("log").size() + 1); }
int nvrtcGetProgramLog(Program* program, char* log) { return !strcpy(log, program->read("log").c_str()); }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return !(*size = program->read("cubin").size()); }
int nvrtcGetCUBIN(Program* program, char* cubin) { return !program->read("cubin").copy(cubin, std::string::npos); }

int nvrtcDestroyProgram(Program** program) {
    std::filesystem::remove_all((*program)->folder);
    delete *program;
    return 0;
}
}
