-- Registers each function of a library with the callback from plain, and a wrapper function with that from twin, if twin
-- is defined. with_context, if defined, gives one more. While a library loads, the only globals are redis and server.
local register, hook = redis.register_function

local function register_both(...)
  local given = {...}
  local named = #given == 1 and given[1]
  local name, callback = given[1], given[2]
  if named then name, callback = named.function_name, named.callback end
  if #given > 2 or not name or not callback then
    -- Let the server report the invalid arguments. It also accepts upper-case field names, so the second call
    -- forces an error if there would be no wrapper function.
    register(...)
    return twin and register({})
  end
  -- A type check: string.dump fails unless callback is a function, and is reachable without globals.
  local register_function = ('').dump
  register_function(callback)
  if named then
    named.callback = plain(callback)
    register(named)
    if twin then
      named.function_name, named.callback = twin_prefix .. name, twin(callback)
      register(named)
    end
    if with_context then
      named.function_name, named.callback = context_prefix .. name, with_context(callback)
      register(named)
    end
    named.function_name, named.callback = name, callback
  else
    register(name, plain(callback))
    if twin then register(twin_prefix .. name, twin(callback)) end
    if with_context then register(context_prefix .. name, with_context(callback)) end
  end
  $REGISTER_FOR_DATABASES
end

local while_loading = {
  register_function = register_both, log = redis.log,
  LOG_DEBUG = redis.LOG_DEBUG, LOG_VERBOSE = redis.LOG_VERBOSE, LOG_NOTICE = redis.LOG_NOTICE,
  LOG_WARNING = redis.LOG_WARNING, REDIS_VERSION = redis.REDIS_VERSION, REDIS_VERSION_NUM = redis.REDIS_VERSION_NUM,
}

-- An escaping value is replaced in every call, with or without a key mapping, because the library may store it
-- for a later call.
local function escape(value, line)
  if not hook then
    if redis.register_function then
      return value == register and register_both or value == redis and while_loading or value
    end
    hook = new_hook()
  end
  return hook(value, line)
end
