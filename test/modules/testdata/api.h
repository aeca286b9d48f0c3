// The part of the servers' module API that the test modules use.
#include <stddef.h>
#include <string.h>
#include <strings.h>

typedef struct Context Context;
typedef struct String String;
typedef struct Key Key;
typedef int Handler(Context *context, String **args, int argCount);

static void (*SetModuleAttribs)(Context *, const char *name, int version, int apiVersion);
static int (*CreateCommand)(Context *, const char *name, Handler *, const char *flags, int firstKey, int lastKey, int step);
static const char *(*StringPtrLen)(String *, size_t *length);
static int (*ReplyWithArray)(Context *, long count);
static int (*ReplyWithCString)(Context *, const char *text);
static int (*ReplyWithString)(Context *, String *);

// IMPORT sets the function pointer called name. A context begins with the server's lookup function.
#define IMPORT(context, name) (*(int (**)(const char *, void *))(context))("RedisModule_" #name, &name)

static void initializeModule(Context *context, const char *name) {
	IMPORT(context, SetModuleAttribs);
	IMPORT(context, CreateCommand);
	IMPORT(context, StringPtrLen);
	IMPORT(context, ReplyWithArray);
	IMPORT(context, ReplyWithCString);
	IMPORT(context, ReplyWithString);
	SetModuleAttribs(context, name, 1, 1);
}

static int equalsText(String *arg, const char *text) { return strcasecmp(StringPtrLen(arg, NULL), text) == 0; }

// echoArguments replies with the arguments that the node received, after the command's name.
static int echoArguments(Context *context, String **args, int argCount) {
	ReplyWithArray(context, argCount - 1);
	for (int i = 1; i < argCount; i++) ReplyWithString(context, args[i]);
	return 0;
}
