// A test double with the command names, key specs and INFO fields of a search module. Its argument chooses the build:
// "redisearch", "redisearch-coordinator", "valkey" or "valkey-coordinator".
#include "api.h"

static const char *(*GetMyClusterID)(void);
static int (*ReplyWithStringBuffer)(Context *, const char *data, size_t length);
static int (*RegisterInfoFunc)(Context *, void (*)(void *info, int isCrashReport));
static int (*InfoAddSection)(void *info, const char *name);
static int (*InfoAddFieldLongLong)(void *info, const char *name, long long value);

static int hasCoordinator;

static int replyWithNodeID(Context *context, String **args, int argCount) {
	return ReplyWithStringBuffer(context, GetMyClusterID(), 40);
}

// getIndexInfo is FT.INFO for an index whose only prefix is its name, or empty if that ends in "wide".
static int getIndexInfo(Context *context, String **args, int argCount) {
	const char *name = StringPtrLen(args[1], NULL);
	ReplyWithArray(context, 2);
	ReplyWithCString(context, "index_definition");
	ReplyWithArray(context, 2);
	ReplyWithCString(context, "prefixes");
	ReplyWithArray(context, 1);
	return ReplyWithCString(context, strstr(name, "wide") ? "" : name);
}

static void addValkeyInfo(void *info, int isCrashReport) {
	InfoAddSection(info, "query");
	InfoAddFieldLongLong(info, "successful_requests_count", 0);
	if (hasCoordinator) {
		InfoAddSection(info, "coordinator");
		InfoAddFieldLongLong(info, "coordinator_server_listening_port", 0);
	}
}

int RedisModule_OnLoad(Context *context, String **args, int argCount) {
	initializeModule(context, "search");
	IMPORT(context, GetMyClusterID);
	IMPORT(context, ReplyWithStringBuffer);
	IMPORT(context, RegisterInfoFunc);
	IMPORT(context, InfoAddSection);
	IMPORT(context, InfoAddFieldLongLong);
	const char *build = StringPtrLen(args[0], NULL);
	hasCoordinator = strstr(build, "coordinator") != NULL;
	if (strstr(build, "valkey")) RegisterInfoFunc(context, addValkeyInfo);
	int key = equalsText(args[0], "redisearch"); // only this build reports an index's name as a key
	return CreateCommand(context, "FT.CREATE", replyWithNodeID, "write", key, key, key) ||
		CreateCommand(context, "FT.SEARCH", replyWithNodeID, "readonly", key, key, key) ||
		CreateCommand(context, "FT.AGGREGATE", replyWithNodeID, "readonly", key, key, key) ||
		CreateCommand(context, "FT.CURSOR", replyWithNodeID, "readonly", 2 * key, 2 * key, key) ||
		CreateCommand(context, "FT.INFO", getIndexInfo, "readonly", key, key, key) ||
		CreateCommand(context, "FT._LIST", replyWithNodeID, "readonly", 0, 0, 0) ||
		CreateCommand(context, "FT.CONFIG", replyWithNodeID, "readonly", key, key, key) ||
		CreateCommand(context, "FT.SUGADD", echoArguments, key ? "write" : "readonly", key, key, key);
}
