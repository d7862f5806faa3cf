/* What Windows 10 has and Wine 8 lacks. .ci/wine builds this DLL, which passes every other call on to ntdll. */
typedef void *Pointer;

int NtOpenFile(Pointer *, unsigned, Pointer, Pointer, unsigned, unsigned);
int NtQueryInformationFile(Pointer, Pointer, Pointer, unsigned, int);
int NtSetInformationFile(Pointer, Pointer, Pointer, unsigned, int);
int NtClose(Pointer);
char SystemFunction036(Pointer, unsigned);

int DllMainCRTStartup(void) { return 1; }

/* Rust's libraries take their random numbers from this. */
int random_bytes(Pointer data, unsigned size) { return SystemFunction036(data, size); }

/* Zig locks files in its cache. fei gives each compiler a cache of its own, so nothing contends. */
int lock(void) { return 0; }

/* Zig deletes and renames with the "Ex" classes, 64 and 65. The older ones have the same first flag. */
int set_information(Pointer file, Pointer status, Pointer data, unsigned size, int class) {
  if (class == 64 || class == 65) *(unsigned *)data &= 1;
  return NtSetInformationFile(file, status, data, size, class == 64 ? 13 : class == 65 ? 10 : class);
}

/* Wine's own looks in the working folder for a name that is relative to a folder's handle. */
int query_attributes(Pointer name, Pointer basic) {
  Pointer file, status[2];
  int error = NtOpenFile(&file, 0x80 /* read attributes */, name, status, 7 /* share all */, 0);
  if (error) return error;
  error = NtQueryInformationFile(file, status, basic, 40, 4 /* basic information */);
  NtClose(file);
  return error;
}
